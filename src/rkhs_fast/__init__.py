"""Fast kernel learning on a CPU: exact models, small models, and proofs of the gap between them."""

import sys as _sys
from importlib.metadata import version as _version

from . import _weights, bounds, kernels, losses, theory
from ._certificate.bound import Certificate
from ._exact.factorization import Factorization, factorize
from ._exact.likelihood import Likelihood
from ._fit.certify import certify
from ._fit.compress import compress
from ._fit.exact import fit_exact
from ._fit.gp import fit_gp
from ._fit.load import load
from ._fit.objective import Evaluation, UnitObjective
from ._fit.path import RegPath, reg_path
from ._fit.units import fit_units
from ._gp.process import GaussianProcess
from ._model import FitInfo, KernelModel
from ._problem import State
from ._runtime.alerts import AccuracyWarning, ConvergenceWarning
from ._runtime.config import config_context
from ._runtime.report import show_config
from .kernels import (
    Amplified,
    Constant,
    CustomKernel,
    Exponential,
    Gaussian,
    InverseMultiquadric,
    Kernel,
    LaplacianL1,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    Product,
    Restricted,
    Sum,
    Transformed,
)
from .kernels._gradients import KernelGradients, gram_vjp, matvec_vjp
from .kernels._products import gram, matvec

# Pickles of version 0.1 hold these modules' former names.
_sys.modules[f"{__name__}._units"] = _weights
_sys.modules[f"{__name__}._units.basis"] = _weights.basis
_sys.modules[f"{__name__}._units.spectrum"] = _weights.spectrum

__version__ = _version("rkhs_fast")

__all__ = [
    "AccuracyWarning",
    "Amplified",
    "Certificate",
    "Constant",
    "ConvergenceWarning",
    "CustomKernel",
    "Evaluation",
    "Exponential",
    "Factorization",
    "FitInfo",
    "Gaussian",
    "GaussianProcess",
    "InverseMultiquadric",
    "Kernel",
    "KernelGradients",
    "KernelModel",
    "LaplacianL1",
    "Likelihood",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "Product",
    "RegPath",
    "Restricted",
    "State",
    "Sum",
    "Transformed",
    "UnitObjective",
    "bounds",
    "certify",
    "compress",
    "config_context",
    "factorize",
    "fit_exact",
    "fit_gp",
    "fit_units",
    "gram",
    "gram_vjp",
    "kernels",
    "load",
    "losses",
    "matvec",
    "matvec_vjp",
    "reg_path",
    "show_config",
    "theory",
]
