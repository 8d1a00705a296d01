"""`LocalProcess`, the Gaussian process whose mean is a local model, and its fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._centers.loop import MAX_STEPS
from .._data import Monitor, Problem, Settings
from .._data.trend import NO_TREND
from .._data.validation import as_problem
from .._gp.blocks import BlockPosterior, Blocks
from .._gp.cells import CellPosterior, noise_groups
from .._gp.factorization import log_density
from .._gp.posterior import NUGGET, harmonic_mean
from .._gp.process import (
    GaussianProcess,
    OutputGroup,
    as_attribute,
    by_output,
    equal_groups,
    read_field,
)
from .._model import LocalModel, archive
from .._native.types import Array
from .._runtime import arrays, threads
from .._runtime.arrays import frozen
from .._runtime.blas_limit import serial_blas
from .._runtime.clock import Clock
from .._runtime.progress import Progress
from .._selection.blocks import neighbours
from .._selection.error_bars import coverage_factor, warn_of_outliers
from .._selection.leave_one_out import LeftOut
from .._selection.process import ProcessOptions, select_for_local_process
from .._selection.records import Records
from ..kernels._scaling import amplified
from .fit import LocalPlan, solve_local
from .planning import all_records, plan_for

#: The log likelihood is summed over blocks of this many neighbours.
_BLOCK_ROWS = 128
#: This many blocks are held in memory at a time.
_BLOCKS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, repr=False)
class LocalProcess(GaussianProcess):
    """The :class:`GaussianProcess` that :func:`fit_gp` makes with the local method.

    Its ``model`` is a :class:`LocalModel`. A variance is that of the cells at the row, blended, and
    rows that share no cell have no covariance. ``log_likelihood`` is a sum over independent blocks
    of neighbours.
    """

    __module__ = "rkhs_fast"

    model: LocalModel  # type: ignore[assignment]
    #: The mean target at each of the model's points.
    _y: Array

    def __repr__(self) -> str:
        return f"LocalProcess({self.kernel}, n_cells={self.model.n_cells})"

    def updated(self, X_more: Any, y_more: Any, *, noise: Any = None) -> "LocalProcess":
        """The process given more rows, with the same kernel. This process is not changed.

        The coarse model and the cells are fitted again, in time that is linear in all the rows.

        Parameters
        ----------
        X_more : array-like of shape (q, d)
        y_more : array-like of shape (q,), or with the columns that y had
        noise : float or array-like, optional
            As in :meth:`GaussianProcess.updated`. If the outputs have their own noise, the new rows
            must keep the ratios between them.

        Returns
        -------
        LocalProcess
            The posterior given the old rows and the new.
        """
        (X, y), model, k = self._more_rows(X_more, y_more), self.model, self._y.shape[1]
        steps = list(self._regrouped(noise, len(y)))
        if not len(y):
            return self
        groups, kernel = [group for group, _ in steps], self.kernel
        more = by_output(groups, [np.full(len(y), each) for _, each in steps])
        least, typical = NUGGET * kernel._diagonal(X), np.resize(model._noise.mean(axis=0), k)
        ratios = typical / typical[0]
        if (1e-6 * more.T + 2 * least < np.abs(more - more[:, :1] * ratios).T).any():
            raise ValueError(f"in a local process, a row's noises must have the ratios {ratios}")
        weight, reg = weights_and_reg(np.append(model._noise[:, 0], np.maximum(more[:, 0], least)))
        y = np.vstack([self._y, y]).reshape(-1, *np.shape(model.intercept))
        every, intercept = arrays.stack(model.centers, X), model.info.intercept
        problem = as_problem(
            every, y, kernel, reg=0.0, sample_weight=weight, intercept=intercept, trend=model.trend
        )
        settings = Settings(np.random.default_rng(0), Monitor(problem))
        with Progress("auto"), serial_blas():
            records = all_records(problem, kernel, settings.clock, settings.rng)
            plan = LocalPlan(cell_size=model.cell_size)
            found = solve_local(problem, records, _one_or_each(reg * ratios), plan, settings)[0]
            noise = as_attribute(groups, [group.noise for group in groups])
            by_row, m = any(group.noise.ndim for group in groups), self._m + X.shape[0]
            found = found._named(model.feature_names, model.target_names)
            return _assembled(found, records, noise, by_row, m, self.output_scales)

    def save(self, path: archive.File) -> None:
        """Write a file that :func:`load` reads, as :meth:`KernelModel.save` does.

        Parameters
        ----------
        path : str, path-like or binary file
            A path is used as given: no suffix is added.
        """
        archive.write(path, "local_gp", self.model._saved() | {"gp": self._saved()})

    def _saved(self) -> dict[str, Any]:
        names = "noise", "output_scales", "log_likelihood", "jitter"
        fields = {"y": self._y, "rows": self._m, "by_row": self._noise_by_row}
        return {name: getattr(self, name) for name in names} | fields

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "LocalProcess":
        return cls._restored(LocalModel._loaded(file), file.part("gp"))

    @classmethod
    def _restored(cls, model: Any, fields: archive.Fields) -> "LocalProcess":
        m, by_row = fields.value("rows", np.int64), fields.value("by_row", np.bool_)
        k, rows = np.size(model.intercept), (m,) * by_row
        noise = np.asarray(stated := read_field(fields, "noise", rows, (*rows, k)))
        each = np.broadcast_to(noise if noise.ndim > by_row else noise[..., None], (*rows, k))
        used = np.broadcast_to(model._noise, (len(model._noise), k))
        groups = [
            OutputGroup(own, np.array(each[..., own[0]]), CellPosterior(model, used[:, own[0]], m))
            for own in equal_groups(each)
        ]
        scales = read_field(fields, "output_scales", np.shape(model.intercept))
        figures = (read_field(fields, name, ()) for name in ("log_likelihood", "jitter"))
        y = read_field(fields, "y", used.shape)
        return cls(model, stated, scales, next(figures), next(figures), tuple(groups), y)


def weights_and_reg(noise: Array) -> tuple[Array | None, float]:
    """The sample weights and the reg of the ridge problem that has this noise on each row."""
    if not noise.any():
        return None, 0.0
    noise = np.maximum(noise, NUGGET * noise.max())
    return noise.min() / noise, harmonic_mean(noise) / len(noise)


def fit_local_process(
    problem: Problem, settings: Settings, options: ProcessOptions
) -> LocalProcess:
    """If the noise is given, the problem must weight its rows as `weights_and_reg` says."""
    m, given = problem.rows.shape[0], options.noise
    records = all_records(problem, None if options.learn else problem.kernel, Clock(), settings.rng)
    if given is None:
        if options.belief is not None:  # copies would look like proof that there is no noise
            records = records._replace(p=records.counts / records.counts.sum())
        else:
            records = records._replace(counts=np.round(records.p * m))
        reg = 1 / records.counts.sum()
    else:
        reg = weights_and_reg(np.full(m, given))[1]
        options = replace(options, noise=reg / records.merged().mass)
    problem, noise, variances, steps = select_for_local_process(problem, records, settings, options)
    model, left = solve_local(
        problem, records, _one_or_each(reg * noise), plan_for(problem), settings
    )
    if options.belief == "auto" and options.learn and given is None and options.free.all():
        warn_of_outliers(left.sample, left.f, problem)
        variances = variances * _widening(left, (left.variances + noise) * variances)
        common = float(np.exp(np.log(variances).mean()))
        model, noise, variances = _amplified(model, common), noise * common, variances / common
    reason = "max_iter" if steps >= settings.cap(MAX_STEPS) else model.info.stop_reason
    info = replace(model.info, n_iter=steps, stop_reason=reason, converged=reason != "max_iter")
    by_row = given is not None and given.ndim > 0
    stated = _one_or_each(noise) if given is None else given
    scales = (
        np.sqrt(variances).reshape(problem.outputs) if problem.k > 1 else np.ones(problem.outputs)
    )
    return _assembled(replace(model, info=info), records, stated, by_row, m, scales)


def _one_or_each(values: Array) -> Any:
    return frozen(values) if np.ptp(values) else float(values[0])


def _widening(left: LeftOut, variances: Array) -> Array:
    """The factor on each output's variance that makes its 95% band cover the left-out targets."""
    return coverage_factor((left.sample.y - left.f) / np.sqrt(variances), left.sample) ** 2


def _amplified(model: LocalModel, factor: float) -> LocalModel:
    """The same function, with this factor on its kernel and noise."""
    kernel, coarse = amplified(model.kernel, factor), model.coarse
    return replace(
        model,
        coarse=coarse._but(kernel=kernel, weights=coarse.weights / factor),
        info=replace(
            model.info, **dict.fromkeys(("reg", "effective_reg"), model.info.reg * factor)
        ),
        _cells=replace(model._cells, kernel=kernel),
        _weights=frozen(model._weights / factor),
        _noise=frozen(model._noise * factor),
    )


def _assembled(
    model: LocalModel, records: Records, noise: Any, by_row: bool, m: int, scales: Any
) -> LocalProcess:
    points, variances = records.merged(), np.atleast_1d(scales) ** 2
    near = neighbours(model._anchors.images(model.centers), _BLOCK_ROWS)
    evidence, y = 0.0, points.y - model.intercept
    y = y if model.trend is None else y - model.trend._values(points.X)
    for part in threads.slices(len(near), _BLOCKS_AT_ONCE):
        blocks = Blocks(model.centers, near[part], NO_TREND)
        for outputs, own in noise_groups(model._noise[blocks.rows], len(variances)):
            fits = BlockPosterior(model.kernel, blocks, y[blocks.rows][:, outputs], own, "nothing")
            n, sizes = len(blocks.used), variances[outputs]
            complexity = fits.complexity() + n * float(np.log(sizes).mean())
            evidence += log_density(float((fits.squares / sizes).sum()), complexity, n, len(sizes))
    jitter = float(np.max(model._noise - model.info.reg / points.mass[:, None]))
    fields = {"noise": noise, "output_scales": scales, "log_likelihood": evidence, "y": points.y}
    fields |= {"rows": m, "by_row": by_row, "jitter": jitter * (jitter > 1e-9 * model._noise.max())}
    return LocalProcess._restored(
        model, archive.Fields({k: np.array(v) for k, v in fields.items()})
    )
