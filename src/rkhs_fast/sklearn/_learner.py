"""What the regressor and the classifier share: from their parameters to a fit."""

from typing import Any

import numpy as np

from .._fit.exact import fit_exact
from .._fit.units import fit_units
from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime.arrays import as_points
from .._runtime.scalars import as_flag, as_generator, as_number
from .._tuning import defaults
from .._tuning.groups import draw
from ..kernels import Kernel
from ..kernels._base import as_kernel
from ..losses import Loss
from ._base import Estimator

_UNIT_DEFAULTS = {
    "n_units": None,
    "centers": "auto",
    "move_centers": "auto",
    "learn_scale": False,
    "search": None,
    "max_excess": None,
}


class Learner(Estimator):
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        reg: float | str = "auto",
        loss: str | Loss = "square",
        n_units: int | None = None,
        fit_intercept: bool = True,
        centers: Any = "auto",
        move_centers: bool | str = "auto",
        learn_scale: bool = False,
        search: str | None = None,
        max_norm: float | None = None,
        max_excess: float | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.reg = reg
        self.loss = loss
        self.n_units = n_units
        self.fit_intercept = fit_intercept
        self.centers = centers
        self.move_centers = move_centers
        self.learn_scale = learn_scale
        self.search = search
        self.max_norm = max_norm
        self.max_excess = max_excess
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def _unit_options(self) -> dict[str, Any] | None:
        """The arguments that only fit_units takes, or None for an exact fit."""
        options = {name: getattr(self, name) for name in _UNIT_DEFAULTS}
        if self.n_units is None and self.max_excess is None and isinstance(self.centers, str):
            for name, usual in _UNIT_DEFAULTS.items():
                if not _is(options[name], usual):
                    raise ValueError(f"{name}={options[name]!r} needs n_units")
            return None
        if not _is(self.solver, "auto"):
            raise ValueError(f"solver={self.solver!r} is for exact fits; leave it as 'auto'")
        return options

    def _choose(
        self, X: Points, y: Array, weight: Array | None, loss: Loss
    ) -> tuple[Kernel, float]:
        """The kernel and reg, from the data where the parameters leave them open."""
        intercept = as_flag(self.fit_intercept, "fit_intercept")
        kernel = None if self.kernel is None else as_kernel(self.kernel)
        reg = None
        if not _is(self.reg, "auto"):
            reg = as_number(self.reg, 'reg, if not "auto",', at_least=0)
        if kernel is not None and reg is not None:
            return kernel, reg
        X = as_points(X, "X", numeric=kernel is None)
        sample = draw(X, y, weight, defaults.SAMPLE_ROWS, as_generator(self.random_state))
        return defaults.choose(sample, kernel, reg, loss, intercept)

    def _solve(
        self, X: Points, y: Array, weight: Array | None, kernel: Kernel, reg: float, units: Any
    ) -> KernelModel:
        options = {
            "reg": reg,
            "loss": self.loss,
            "sample_weight": weight,
            "intercept": self.fit_intercept,
            "max_norm": self.max_norm,
            "tol": self.tol,
            "max_iter": self.max_iter,
            "random_state": self.random_state,
        }
        if units is None:
            return fit_exact(X, y, kernel, solver=self.solver, **options)
        return fit_units(X, y, kernel, **units, **options)

    def _keep(self, model: KernelModel, reg: float, n_iter: int) -> None:
        self.model_, self.kernel_, self.reg_ = model, model.kernel, reg
        self.n_iter_ = max(n_iter, 1)


def iterations(model: KernelModel) -> int:
    assert model.info is not None
    return model.info.n_iter


def _is(value: Any, usual: Any) -> bool:
    """Equality that is safe for arrays."""
    return value is usual or (np.isscalar(value) and bool(value == usual))
