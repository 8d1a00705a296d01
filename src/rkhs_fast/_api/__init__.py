"""The public functions and classes that a prediction does not need.

The root package imports this one when any of these names is first used. The modules here validate
the caller's arguments and hand the work to the layers below.
"""

from importlib.metadata import version

from .._certificate.certificate import Certificate
from .._data import State
from .._gp.factorization import Factorization, Likelihood, factorize
from .._gp.process import GaussianProcess
from .._local.process import LocalProcess
from .._selection.trials import Trial, Tuning
from .certify import certify, compress
from .exact import fit_exact
from .gp import fit_gp
from .local import fit_local
from .objective import Evaluation, UnitObjective
from .path import RegPath, reg_path
from .report import show_config
from .tune import tune
from .units import fit_units

__version__ = version("rkhs_fast")

__all__ = [
    "Certificate",
    "Evaluation",
    "Factorization",
    "GaussianProcess",
    "Likelihood",
    "LocalProcess",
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
    "fit_local",
    "fit_units",
    "reg_path",
    "show_config",
    "tune",
]
