"""What the regressor and the classifier share: from their parameters to a fit."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from .._fit.exact import fit_exact
from .._fit.outputs import as_regs, one_reg
from .._fit.units import fit_units
from .._model import KernelModel
from .._model.importances import importances
from .._native.types import Array
from .._problem import Problem
from .._problem.arguments import as_problem
from .._runtime.arrays import is_dense, is_lazy
from .._runtime.clock import Clock
from .._runtime.frames import by_name
from .._runtime.scalars import as_flag, as_generator, as_number
from .._selection.judge import Candidate
from .._selection.leave_one_out import LeftOut, left_out_of_model
from .._selection.sample import Records, draw_records, has_labels
from .._selection.search import TUNING, select_model
from .._selection.trials import Request, SearchLog
from ..kernels import Gaussian, Kernel
from ..kernels._products import by_chunks
from ..losses import Loss
from ._base import Estimator, as_weights

#: The share of the time left that the fit gets. Error bars or probabilities follow it.
FITTING = 0.85
#: Importances take about this many kernel values, on rows that number between the other two.
_GRADIENT_WORK, _FEWEST_ROWS, _MOST_ROWS = 1 << 23, 32, 1024
#: The rows whose left-out predictions calibrate an n-unit model, and fewer if the time is up.
_CALIBRATION_ROWS, _HURRIED_ROWS = 2000, 256
_UNIT_DEFAULTS = {
    "n_units": None,
    "centers": "auto",
    "move_centers": "auto",
    "learn_scale": False,
    "search": None,
    "max_excess": None,
}


class KernelEstimator(Estimator):
    max_time: float | None = None  # pickles of version 0.1 lack it

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        reg: Any = "auto",
        loss: str | Loss = "square",
        n_units: int | None = None,
        fit_intercept: bool = True,
        centers: Any = "auto",
        move_centers: bool | str = "auto",
        learn_scale: bool | str = False,
        search: str | None = None,
        max_norm: float | None = None,
        max_excess: float | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        max_time: float | None = None,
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
        self.max_time = max_time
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

    def _data(
        self, X: Any, y: Any, weight: Any, units: Any, **options: Any
    ) -> tuple[Any, Any, Any]:
        """Validated arrays, or Dask arrays with the same chunks."""
        if not is_lazy(X):
            X, y = self._validated(X, y, **options)
            return X, y, as_weights(weight, X.shape[0])
        from .._problem.dask_rows import aligned  # Dask is optional

        if units is None:
            raise TypeError(
                "X is a Dask collection, but an exact fit needs all the rows in memory. Set "
                "n_units, so that fit_units reads a chunk at a time, or pass X.compute()."
            )
        weight = None if isinstance(weight, numbers.Real) and as_weights(weight, 1) else weight
        columns = aligned(X, y, self._first_kernel(), weight, keep=False)
        self._check_columns(X, y if options.get("multi_output") else None, reset=True)
        return columns[0], columns[1], None if weight is None else columns[2]

    def _check_columns(self, X: Any, y: Any = None, *, reset: bool) -> None:
        """Their number and names, from an empty array or frame like a Dask collection's chunks."""
        empty = X._meta if hasattr(X, "columns") else np.empty((0, *X.shape[1:]))
        validate_data(
            self, self._matched(empty, y, reset=reset), reset=reset, skip_check_array=True
        )

    def _by_chunks(self, function: Callable[[Any], Array], X: Any) -> Array:
        """A function of validated rows. With n units, a Dask X gives a lazy Dask array."""
        if not is_lazy(X) or self._unit_options() is None:
            return function(self._queries(X))
        check_is_fitted(self)
        self._check_columns(X, reset=False)
        return by_chunks(self.kernel_, function, self.model_._ordered(X))

    def _first_kernel(self) -> Kernel:
        return Gaussian() if self.kernel is None else self.kernel

    def _problem(self, X: Any, y: Any, weight: Any) -> Problem:
        if isinstance(self.reg, str) and self.reg != "auto":
            as_number(self.reg, 'reg, if not "auto",')
        return as_problem(
            X,
            y,
            self._first_kernel(),
            reg=one_reg(self.reg),
            loss=self.loss,
            sample_weight=weight,
            intercept=as_flag(self.fit_intercept, "fit_intercept"),
            max_norm=self.max_norm,
        )

    def _choose(
        self, problem: Problem, groups: Array | None, clock: Clock, *, own_regs: bool
    ) -> tuple[Candidate, Records | None]:
        """The kernel and reg, from the data where the parameters leave them open.

        With them comes any sample of the rows that was drawn.
        """
        reg: Any = as_regs(self.reg, problem)
        reg = reg if problem.reg_is_open else problem.reg
        learns = not _is(self.learn_scale, False)
        if self.kernel is not None and (reg is not None or learns):
            return Candidate(self.kernel, "auto" if reg is None else reg), None
        n_units = self.n_units if isinstance(self.n_units, numbers.Integral) else None
        if n_units is None and self._unit_options() is not None:
            n_units = problem.rows.shape[0]
        request = Request.of(
            problem,
            self.kernel,
            reg,
            n_units=n_units and max(int(n_units), 1),
            matrix=not learns,
            own_regs=own_regs and self.max_norm is None and self.max_excess is None and not learns,
        )
        log = SearchLog(Clock(TUNING * clock.left))
        rng = as_generator(self.random_state)
        best, freedom, sample = select_model(problem, request, rng, log, groups)
        # As the kernel changes, so does the reg that suits it.
        reg = "auto" if learns and reg is None else best.reg
        return Candidate(best.kernel, reg, freedom), sample

    def _solve(
        self, X: Any, y: Any, weight: Any, kernel: Kernel, reg: Any, units: Any, seconds: float
    ) -> KernelModel:
        options = {
            "reg": reg,
            "loss": self.loss,
            "sample_weight": weight,
            "intercept": self.fit_intercept,
            "max_norm": self.max_norm,
            "tol": self.tol,
            "max_iter": self.max_iter,
            "max_time": None if self.max_time is None else max(seconds, 1e-9),
            "random_state": self.random_state,
        }
        if units is None:
            return fit_exact(X, y, kernel, solver=self.solver, **options)
        units = units | {"centers": by_name(self.centers, self._feature_names, "centers")}
        return fit_units(X, y, kernel, **units, **options)

    def _keep(self, model: KernelModel, reg: Any, n_iter: int, problem: Problem) -> None:
        model = model._named(self._feature_names, self._target_names)
        self.model_, self.kernel_, self.n_iter_ = model, model.kernel, max(n_iter, 1)
        self.reg_ = model.info.reg if model.info else reg
        self.__dict__.pop("feature_importances_", None)
        if model.kernel._differentiable and is_dense(model.centers):
            k = np.size(model.intercept)
            count = np.clip(_GRADIENT_WORK // (k * model.n_units + 1), _FEWEST_ROWS, _MOST_ROWS)
            rows = problem.rows.sample(int(count), np.random.default_rng(0)).rows
            if is_dense(rows.X):
                self.feature_importances_ = importances(model.predict_gradient, rows.X, rows.p, k)

    def _left_out(
        self,
        problem: Problem,
        groups: Array | None,
        sample: Records | None,
        clock: Clock,
        rows: Array | None = None,
        mixing: Array | None = None,
    ) -> tuple[LeftOut, Array | None]:
        """What the model would have predicted for its own rows, had it not seen them.

        With it come the rows that are an exact model's centres. `rows` are those of a model without
        a record, as the caller numbers them.
        """
        model, (m, d) = self.model_, problem.rows.shape
        late = info.stop_reason == "time" if (info := model.info) else clock.cut_short
        regs = np.full(np.size(model.intercept), info.effective_reg if info else self.reg_)
        # A singular K leaves the weights to a few rows, which stand for the others.
        singular = (info and info.solver == "pivoted") or model.kernel._dimension(d) <= m
        rows = info.center_indices if info else rows
        if self._unit_options() is not None or late or singular or rows is None:
            rows, m = None, _HURRIED_ROWS if late else _CALIBRATION_ROWS
        elif problem.counted is not None:
            rows = np.flatnonzero(problem.counted).searchsorted(rows)
        rng, labels = np.random.default_rng(0), has_labels(problem)
        if sample is None or (rows is not None and sample.share < 1):
            sample = draw_records(problem.rows, m, rng, self.kernel, labels=labels, groups=groups)
        sample = sample if rows is not None else sample.thinned(m, rng)
        return left_out_of_model(model, problem, sample, regs, rows, mixing), rows


def in_memory(*columns: Any) -> tuple[Any, ...]:
    return tuple(column.compute() if is_lazy(column) else column for column in columns)


def iterations(model: KernelModel) -> int:
    assert model.info is not None
    return model.info.n_iter


def _is(value: Any, usual: Any) -> bool:
    """Equality that is safe for arrays."""
    return value is usual or (np.isscalar(value) and bool(value == usual))
