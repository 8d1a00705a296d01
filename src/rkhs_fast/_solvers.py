"""The public names that a prediction does not need. The root imports them when one is asked for."""

from importlib.metadata import version

from ._certificate.bound import Certificate
from ._exact.factorization import Factorization, factorize
from ._exact.likelihood import Likelihood
from ._fit.certify import certify
from ._fit.compress import compress
from ._fit.exact import fit_exact
from ._fit.gp import fit_gp
from ._fit.objective import Evaluation, UnitObjective
from ._fit.path import RegPath, reg_path
from ._fit.tune import tune
from ._fit.units import fit_units
from ._gp.process import GaussianProcess
from ._problem import State
from ._runtime.report import show_config
from ._selection.trials import Trial, Tuning

__version__ = version("rkhs_fast")

__all__ = [
    "Certificate",
    "Evaluation",
    "Factorization",
    "GaussianProcess",
    "Likelihood",
    "RegPath",
    "State",
    "Trial",
    "Tuning",
    "UnitObjective",
    "__version__",
    "certify",
    "compress",
    "factorize",
    "fit_exact",
    "fit_gp",
    "fit_units",
    "reg_path",
    "show_config",
    "tune",
]
