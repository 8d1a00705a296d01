"""`FitInfo`, the record that a fit attaches to its model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._native.types import Array
from .._runtime.arrays import frozen
from ..losses import _UNSAVED, Loss, _as_loss, _short_form
from .archive import Fields

#: Each saved field other than `loss` has this dtype, and one of these numbers of axes.
_STORED: dict[str, tuple[type, tuple[int, ...]]] = {
    "reg": (np.float64, (0, 1)),
    "effective_reg": (np.float64, (0, 1)),
    "intercept": (np.bool_, (0,)),
    "max_norm": (np.float64, (0,)),
    "weighted": (np.bool_, (0,)),
    "objective": (np.float64, (0,)),
    "converged": (np.bool_, (0,)),
    "stop_reason": (np.str_, (0,)),
    "n_iter": (np.int64, (0,)),
    "solver": (np.str_, (0,)),
    "rank": (np.int64, (0,)),
    "jitter": (np.float64, (0,)),
    "history": (np.float64, (1,)),
    "center_indices": (np.int64, (1,)),
    "residual": (np.float64, (0,)),
    "gap": (np.float64, (0,)),
    "multipliers": (np.float64, (1, 2)),
    "excess": (np.float64, (0,)),
}
#: These fields are left out of the file when they are None.
_OPTIONAL = {"max_norm", "center_indices", "residual", "gap", "multipliers", "excess"}


@dataclass(frozen=True, eq=False, kw_only=True)
class FitInfo:
    """The problem that a model solves, and how it was solved.

    E is the objective: the weighted mean loss plus ``reg`` times the squared RKHS norm.

    Attributes
    ----------
    loss : str or Loss
        The name, for a loss that has one. A ``CustomLoss`` comes back from a file as "custom".
    reg : float or ndarray of shape (k,)
        The penalty in E, or that of each output. After ``reg="auto"``, the value chosen.
    effective_reg : float or ndarray of shape (k,)
        The penalty that gives this model without a constraint: ``reg`` plus the multiplier of
        ``max_norm``.
    intercept, weighted : bool
        Whether an intercept was fitted, and whether ``sample_weight`` was given.
    max_norm : float or None
        The bound on the RKHS norm, if the fit had one.
    objective : float
        E at the model, with the true loss and ``reg``.
    converged : bool
        Whether the solver came to its end, and a separate check of the result confirmed it.
    stop_reason : str
        "tolerance", "rounding" (no further progress was possible), "validation" (the error on
        held-out rows began to rise), "unproved" (the check failed), "max_iter", "callback", "time",
        or "max_units" (``n_units`` came before ``max_excess``). The first three are converged.
    n_iter : int
        The number of iterations, which is the length of ``history``.
    solver : str
        The name of the method that produced the model.
    rank : int
        The number of independent units. Centres that add nothing to the others have weight 0.
    jitter : float
        The penalty that stood in for ``reg=0`` when ``max_norm`` proved inactive; otherwise 0.
    history : tuple of float
        The objective after each iteration.
    center_indices : ndarray or None
        The rows of the caller's X that are the centres, if they are rows of X.
    residual : float or None
        The relative residual of an exact square-loss solve.
    gap : float or None
        For a loss with kinks, a duality gap: E is within this of its least value over the
        whole space (exact fits) or over the model's centres (n-unit fits).
    multipliers : ndarray or None
        The dual solution behind ``gap``, shaped like y.
    excess : float or None
        The certified excess of a fit with ``max_excess``.
    """

    __module__ = "rkhs_fast"

    loss: str | Loss
    reg: Any
    effective_reg: Any
    intercept: bool
    max_norm: float | None
    weighted: bool
    objective: float
    converged: bool
    stop_reason: str
    n_iter: int
    solver: str
    rank: int
    jitter: float = 0.0
    history: tuple[float, ...] = field(default=(), repr=False)
    center_indices: Array | None = field(default=None, repr=False)
    residual: float | None = None
    gap: float | None = None
    multipliers: Array | None = field(default=None, repr=False)
    excess: float | None = None

    def __post_init__(self) -> None:
        for name in ("reg", "effective_reg", "center_indices", "multipliers"):
            if np.ndim(array := getattr(self, name)):
                object.__setattr__(self, name, frozen(array))

    def __setstate__(self, state: dict[str, Any]) -> None:
        FitInfo.__init__(self, **state)

    def _saved(self) -> dict[str, Any]:
        unsaved = self.loss == _UNSAVED or _as_loss(self.loss)._stored() is None
        return {"loss": _UNSAVED if unsaved else _as_loss(self.loss)} | {
            name: np.asarray(value, dtype)
            for name, (dtype, _) in _STORED.items()
            if (value := getattr(self, name)) is not None
        }

    @classmethod
    def _loaded(cls, file: Fields) -> "FitInfo":
        values: dict[str, Any] = {
            name: file.value(name, *form) if name in file or name not in _OPTIONAL else None
            for name, form in _STORED.items()
        }
        values["history"] = tuple(file.value("history", *_STORED["history"]).tolist())
        unsaved = str(file["loss"]) == _UNSAVED
        return cls(loss=_UNSAVED if unsaved else _short_form(file.loss("loss")), **values)
