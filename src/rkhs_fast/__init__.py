"""Fast kernel learning on a CPU: exact models, small models, and proofs of the gap between them."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import kernels, losses
from ._load import load
from ._model import FitInfo, KernelModel, LocalModel, PolynomialTrend
from ._runtime.alerts import AccuracyWarning, ConvergenceWarning
from ._runtime.config import config_context
from ._runtime.deferred import imported as _imported
from .kernels import (
    Amplified,
    Completed,
    Constant,
    CustomKernel,
    Exponential,
    Gaussian,
    InverseMultiquadric,
    Kernel,
    LaplacianL1,
    Linear,
    Matern,
    Multiquadric,
    Periodic,
    Polyharmonic,
    Polynomial,
    Product,
    Restricted,
    Spherical,
    Sum,
    Transformed,
)
from .kernels._gram import KernelGradients, gram, gram_vjp, matvec, matvec_vjp

if _TYPE_CHECKING:
    from . import bounds, theory
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import on first use the names that a prediction does not need."""
        if name in ("bounds", "theory"):
            return _imported(f"{__name__}.{name}")
        if name not in __all__ and name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_imported(f"{__name__}._api"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})


__all__ = [
    "AccuracyWarning",
    "Amplified",
    "Certificate",
    "Completed",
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
    "LocalModel",
    "LocalProcess",
    "Matern",
    "Multiquadric",
    "Periodic",
    "Polyharmonic",
    "Polynomial",
    "PolynomialTrend",
    "Product",
    "RegPath",
    "Restricted",
    "Spherical",
    "State",
    "Sum",
    "Transformed",
    "Trial",
    "Tuning",
    "UnitObjective",
    "bounds",
    "certify",
    "compress",
    "config_context",
    "factorize",
    "fit_exact",
    "fit_gp",
    "fit_local",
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
    "tune",
]
