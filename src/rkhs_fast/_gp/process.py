"""The fitted Gaussian process: its predictions, its updates and its saved form.

The outputs share the kernel and the centres. They fall into groups of equal noise, and each group
has one posterior.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import lapack

from .._data import Problem
from .._data.trend import trend_of
from .._linalg import dense
from .._linalg.cholesky import Triangle
from .._model import FitInfo, KernelModel, archive
from .._native.types import Array, Points
from .._runtime import arrays, memory, threads
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.arrays import FLOAT64
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import Names, by_name
from .._runtime.scalars import as_count, as_generator
from ..kernels import Kernel
from ..kernels._completion import uncompleted
from .factorization import as_noise, more_noise, std_gradient
from .posterior import ExactPosterior, Posterior, harmonic_mean
from .slopes import SlopePosterior, Slopes
from .variational import VariationalPosterior, variational_posterior

#: A mean whose equations have a residual above this share of y's spread is reported as inaccurate.
_MAX_MISFIT = 1e-4
#: A posterior variance below this share of the prior's is rounding, and is not sampled.
_MIN_SAMPLED_VARIANCE = 1e-15
#: `std_gradient` holds the features of this many rows at a time.
_GRADIENT_ROWS = 1024


class OutputGroup(NamedTuple):
    """Outputs that have the same noise, and their posterior.

    `noise` is as it was asked for, without jitter: a number, or one for each row.
    """

    outputs: Array
    noise: Array
    #: A `Posterior`, or in a local process a `CellPosterior`.
    posterior: Any


@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess:
    """A posterior over functions, made by :func:`fit_gp`. It is immutable.

    All its predictions are of the function f, without the noise.

    Attributes
    ----------
    model : KernelModel
        The posterior mean. A :class:`LocalProcess` has a :class:`LocalModel`.
    noise : float or ndarray of shape (m,), (k,) or (m, k)
        The variance of the noise, as given or learned: a number, or one for each row. If the
        outputs have their own, it has a last axis for them.
    output_scales : float or ndarray of shape (k,)
        Output o has ``output_scales[o]**2`` times the kernel and the noise. The scales are 1
        unless there are several outputs, and both the kernel and the noise were learned.
    log_likelihood : float
        The log marginal likelihood of all the training targets, at the best constant mean. With a
        polynomial trend, or a kernel that needs a trend, it is the restricted likelihood. With
        ``n_units`` it is a lower bound, and only an approximation once an update has added centres.
    jitter : float
        The most that had to be added to any row's noise.
    """

    __module__ = "rkhs_fast"

    model: KernelModel
    noise: Any
    output_scales: Any
    log_likelihood: float
    jitter: float
    #: The groups are independent, so the whole posterior is their product.
    _posterior: tuple[OutputGroup, ...]

    def __repr__(self) -> str:
        each = "row" if self._noise_by_row else "output"
        noise = f"one per {each}" if np.ndim(self.noise) else f"{self.noise:.6g}"
        return f"GaussianProcess({self.kernel}, noise={noise}, n_units={self.model.n_units})"

    @property
    def _m(self) -> int:
        return int(self._posterior[0].posterior.m)

    @property
    def _noise_by_row(self) -> bool:
        return any(group.noise.ndim for group in self._posterior)

    @property
    def kernel(self) -> Kernel:
        """The prior covariance, with its learned parameters."""
        return self.model.kernel

    def predict(self, X: Any) -> Array:
        """The posterior mean.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q,) or (q, k)
        """
        return self.model.predict(X)

    def predict_gradient(self, X: Any) -> Array:
        """The gradient of the posterior mean with respect to each row.

        Parameters
        ----------
        X : array-like of shape (q, d)

        Returns
        -------
        ndarray of shape (q, d) or (q, k, d)
        """
        return self.model.predict_gradient(X)

    def std(self, X: Any) -> Array:
        """The posterior standard deviation, computed in bounded memory.

        It includes the uncertainty of the trend, but not the noise. The standard deviation of
        a new observation is ``sqrt(std**2 + output_scales**2 * noise)``.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q,) or (q, k)
        """
        with serial_blas():
            X = self.model._queries(X)
            variances = [group.posterior.variance(X) for group in self._posterior]
        std = np.sqrt(by_output(self._posterior, variances)) * self.output_scales
        return np.asarray(std.reshape(len(std), *np.shape(self.output_scales)))

    def std_gradient(self, X: Any) -> Array:
        """The gradient of :meth:`std` with respect to each row. It is 0 where ``std`` is.

        Parameters
        ----------
        X : array-like of shape (q, d)

        Returns
        -------
        ndarray of shape (q, d) or (q, k, d)
        """
        X, scales = self.model._queries(X), np.asarray(self.output_scales)
        self.kernel._require_gradient("std_gradient", self.model.centers, X)
        found = np.empty((len(X), scales.size, X.shape[1]))
        # BLAS starts no threads for one row, and limiting it would take as long as the rest.
        with serial_blas() if len(X) > 1 or self.model.n_units > _GRADIENT_ROWS else nullcontext():
            for rows in threads.slices(len(X), _GRADIENT_ROWS):
                for outputs, _, posterior in self._posterior:
                    slopes = std_gradient(*posterior.variance_and_gradient(X[rows]))
                    found[rows, outputs] = slopes[:, None]
        found *= scales.reshape(-1, 1)
        return found if scales.ndim else found[:, 0]

    def covariance(self, X: Any) -> Array:
        """The posterior covariance between the rows. Different outputs are independent.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)

        Returns
        -------
        ndarray of shape (q, q) or (q, q, k)
        """
        X, scales = self.model._queries(X), self.output_scales
        with serial_blas():
            if not np.ndim(scales):
                return np.asarray(self._posterior[0].posterior.covariance(X))
            q, k = X.shape[0], len(scales)
            memory.require(8 * q * q * (k + 1), "the covariance", "Ask for fewer rows.")
            C = np.empty((q, q, k))
            for outputs, _, posterior in self._posterior:
                C[..., outputs] = posterior.covariance(X)[..., None]
        C *= scales**2
        return C

    def sample(self, X: Any, size: int, random_state: Any = 0) -> Array:
        """Draw the function's values at the rows from the posterior.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (q, d)
        size : int
            The number of draws.
        random_state : int, numpy.random.Generator or None

        Returns
        -------
        ndarray of shape (size, q) or (size, q, k)
        """
        size, rng = as_count(size, "size", at_least=0), as_generator(random_state)
        X, scales = self.model._queries(X), np.atleast_1d(self.output_scales)
        q, k = X.shape[0], len(scales)
        memory.require(8 * q * (2 * q + 3 * size * k), "the sample", "Ask for fewer rows or draws.")
        draws = rng.standard_normal((size, k, q))
        for outputs, _, posterior in self._posterior if q else ():
            with serial_blas():
                least = _MIN_SAMPLED_VARIANCE * posterior.kernel._diagonal(X).max()
                C = posterior.covariance(X)
                U, order, rank, _ = lapack.dpstrf(C.T, tol=least, overwrite_a=1)
                own = draws[:, outputs].reshape(-1, q)
                own[:, order - 1] = dense.matmul(own[:, :rank], np.triu(U[:rank]))
            draws[:, outputs] = own.reshape(size, len(outputs), q)
        draws = draws.transpose(0, 2, 1) * scales
        return np.asarray(draws.reshape(size, q, *np.shape(self.output_scales)) + self.predict(X))

    def updated(self, X_more: Any, y_more: Any, *, noise: Any = None) -> "GaussianProcess":
        """The process given q more rows, with the same kernel. This process is not changed.

        It takes O(m^2 q) time. With ``n_units`` it may add centres, and takes O(n^2 (n + q)).

        Parameters
        ----------
        X_more : array-like of shape (q, d)
        y_more : array-like of shape (q,), or with the columns that y had
        noise : float or array-like of shape (q,), optional
            The new rows' noise. By default it is that of the old rows, if they all have the same.
            If the outputs have their own noise, it is broadcast against ``y_more``, so it is a
            number or has the shape (k,), (q, 1) or (q, k).

        Returns
        -------
        GaussianProcess
            The posterior given the old rows and the new.
        """
        X, y = self._more_rows(X_more, y_more)
        count = len(y)
        with serial_blas():
            steps = list(self._regrouped(noise, count))
            if not count:
                return self
            basis = self._posterior[0].posterior
            for group, more in steps:
                basis = group.posterior.widened(basis, X, more)
            groups = [
                OutputGroup(own, joint, posterior.extended(basis, X, y.take(own, axis=1), more))
                for (own, joint, posterior), more in steps
            ]
            info = cast(FitInfo, self.model.info)
            found = _assembled(groups, self.output_scales, info.stop_reason, info.n_iter)
        return found._named(self.model.feature_names, self.model.target_names)

    def _more_rows(self, X_more: Any, y_more: Any) -> tuple[Points, Array]:
        """The validated arguments of `updated`, with y as a matrix."""
        X = self.kernel._points(self.model._ordered(X_more, "X_more"), "X_more")
        arrays.check_features(X, "X_more", self.model.centers.shape[1], "the process")
        y_more = by_name(y_more, self.model.target_names, "y_more")
        y = arrays.as_columns(y_more, "y_more", count := X.shape[0], "X_more")
        if y.shape[1:] != (outputs := np.shape(self.output_scales)):
            raise ValueError(f"y_more must have shape {(count, *outputs)}, got {y.shape}")
        return X, arrays.clean(arrays.as_matrix(y))

    def _regrouped(self, noise: Any, count: int) -> Iterator[tuple[OutputGroup, Array]]:
        """Yield each group with the noise of all its rows, old and new, and the new rows' noise.

        A group splits if its outputs are given different noise.
        """
        if noise is None or len(self._posterior) == 1:
            for group in self._posterior:
                more, joint = more_noise(group.noise, self._m, noise, count)
                yield group._replace(noise=joint), more
            return
        noise, k = arrays.as_real(noise, "noise"), len(self.output_scales)
        if noise.shape not in ((), (k,), (count, 1), (count, k)):
            raise ValueError(
                "the outputs have their own noise, so noise must be a number or have shape "
                f"({k},), ({count}, 1) or ({count}, {k}), got {noise.shape}"
            )
        noise = np.broadcast_to(noise, (*noise.shape[:-1], k))
        for outputs, old, posterior in self._posterior:
            for some in equal_groups(noise[..., outputs]):
                more, joint = more_noise(old, self._m, noise[..., outputs[some[0]]], count)
                yield OutputGroup(outputs[some], joint, posterior.picked(some)), more

    def _named(self, features: Names, targets: Names) -> "GaussianProcess":
        return replace(self, model=self.model._named(features, targets))

    def save(self, path: archive.File) -> None:
        """Write a file that :func:`load` reads, as :meth:`KernelModel.save` does.

        An exact process stores its training rows, and factors them again when first needed.

        Parameters
        ----------
        path : str, path-like or binary file
            A path is used as given: no suffix is added.
        """
        archive.write(path, "gp", self.model._saved() | {"gp": self._saved()})

    def _saved(self) -> dict[str, Any]:
        names = "noise", "output_scales", "log_likelihood", "jitter"
        fields = {name: getattr(self, name) for name in names}
        if len(self._posterior) == 1:
            return {**fields, **self._posterior[0].posterior.saved()}
        for outputs, _, posterior in self._posterior:
            fields |= {f"{outputs[0]}.{name}": value for name, value in posterior.saved().items()}
        return fields | {
            "groups": by_output(self._posterior, [g.outputs[0] for g in self._posterior])
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "fields": self._saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = archive.Fields({name: np.array(value) for name, value in state["fields"].items()})
        vars(self).update(vars(self._restored(state["model"], fields)))

    @classmethod
    def _loaded(cls, file: archive.Fields) -> "GaussianProcess":
        return cls._restored(KernelModel._loaded(file), file.part("gp"))

    @classmethod
    def _restored(cls, model: KernelModel, fields: archive.Fields) -> "GaussianProcess":
        if model.info is None:
            raise ValueError("it has no info")
        k, groups = arrays.as_matrix(model.weights).shape[1], []
        several = "groups" in fields
        for outputs in equal_groups(
            np.asarray(read_field(fields, "groups", (k,))) if several else np.ones(k)
        ):
            own = fields.part(str(outputs[0])) if several else fields
            kind = (
                SlopePosterior
                if "slopes" in own
                else ExactPosterior
                if "y" in own
                else VariationalPosterior
            )
            posterior = kind.restored(
                model, len(outputs), trend_of(model), partial(read_field, own)
            )
            noise = fields["noise"]
            if several:
                noise = read_field(fields, "noise", (k,), (posterior.m, k))[..., outputs[0]]
            groups.append(OutputGroup(outputs, as_noise(noise, posterior.m), posterior))
        return cls(
            model,
            as_attribute(groups, [group.noise for group in groups]),
            read_field(fields, "output_scales", model.weights.shape[1:]),
            read_field(fields, "log_likelihood", ()),
            read_field(fields, "jitter", ()),
            tuple(groups),
        )


def conditioned(
    problem: Problem,
    centers: Points | None,
    noise: Array,
    factors: Array,
    scales: Any,
    stop_reason: str,
    n_iter: int,
    slopes: tuple[Slopes, float] | None = None,
) -> GaussianProcess:
    """The process with the problem's kernel, given its rows. Without `centers` it is exact.

    Output o has ``scales[o]**2`` times the kernel and ``scales[o]**2 * factors[o]`` times `noise`,
    which is a number or one for each row. With `centers` and a noise for each row, the problem must
    weight its rows by the inverse of the noise. `scales` has the shape of a row of y. Any observed
    `slopes` come with their noise.
    """
    kernel, noise, alike = problem.kernel, np.asarray(noise), equal_groups(factors)
    whole: Posterior
    if centers is None:
        rows = problem.rows.in_memory("")
        X, y = kernel._own(rows.X, FLOAT64), arrays.frozen(rows.y, FLOAT64)
        if len(alike) > 1:
            what = f"an exact Gaussian process with {len(alike)} levels of noise on {len(y)} rows"
            memory.require(8 * len(alike) * Triangle.entries(len(y)), what, "Pass n_units.")
        given = kernel, X, y, noise, problem.trend
        whole = ExactPosterior(*given) if slopes is None else SlopePosterior.at(*given, *slopes)
    else:
        whole = variational_posterior(problem, kernel._own(centers, FLOAT64), harmonic_mean(noise))
    groups = []
    for outputs in alike:
        factor = float(factors[outputs[0]])
        groups.append(
            OutputGroup(outputs, np.asarray(factor * noise), whole.picked(outputs, factor))
        )
    return _assembled(groups, scales, stop_reason, n_iter)


def _assembled(
    groups: list[OutputGroup], scales: Any, stop_reason: str, n_iter: int
) -> GaussianProcess:
    """Check each group's posterior, and join their means in one model."""
    first, variances = groups[0].posterior, np.atleast_1d(scales) ** 2
    weights = np.empty((first.centers.shape[0], len(variances)))
    coefficients, regs = np.empty((max(first.trend.size, 1), len(variances))), []
    objective = evidence = residual = jitter = added_reg = 0.0
    for place, (outputs, noise, posterior) in enumerate(groups):
        posterior, used, misfit = posterior.checked(noise, _MAX_MISFIT)
        groups[place] = OutputGroup(outputs, noise, posterior)
        weights[:, outputs], coefficients[:, outputs], squares = posterior.fit
        regs.append(reg := harmonic_mean(noise) / first.m)
        objective += reg * float(squares.sum())
        evidence += posterior.evidence(variances[outputs])
        residual = float(np.maximum(misfit, residual))
        if added := float((used - noise).max()):
            jitter = max(added, jitter)
            added_reg = max(harmonic_mean(used) / first.m - reg, added_reg)
    if residual > _MAX_MISFIT:
        warn(
            f"K + diag(noise) is singular to working precision, and with a jitter of {jitter:.1e} "
            f"the mean misses its equations by {residual:.1e} of y's spread. Rows that are "
            'equal or close have different y: use more noise, or noise="auto".',
            AccuracyWarning,
        )
    info = FitInfo(
        loss="square",
        reg=as_attribute(groups, regs),
        effective_reg=as_attribute(groups, regs),
        intercept=bool(first.trend),
        max_norm=None,
        weighted=any(group.noise.min() < group.noise.max() for group in groups),
        objective=objective,
        converged=stop_reason in ("tolerance", "rounding") and residual <= _MAX_MISFIT,
        stop_reason=stop_reason if residual <= _MAX_MISFIT else "unproved",
        n_iter=n_iter,
        solver="cholesky",
        rank=len(weights),
        jitter=added_reg,
        residual=residual,
    )
    # The weights are orthogonal to the trend, so the polynomials that complete a kernel add
    # nothing.
    model = KernelModel(
        uncompleted(first.kernel) if first.trend.needed else first.kernel,
        first.centers,
        weights.reshape(-1, *np.shape(scales)),
        coefficients[0].reshape(np.shape(scales)),
        trend=first.trend.polynomial(coefficients),
        info=info,
    )
    noise = as_attribute(groups, [group.noise for group in groups])
    return GaussianProcess(model, noise, _array_or_float(scales), evidence, jitter, tuple(groups))


def equal_groups(values: Array) -> list[Array]:
    """The indices along the last axis, in groups that hold equal values."""
    places: dict[bytes, list[int]] = {}
    for place in range(values.shape[-1]):
        places.setdefault(values[..., place].tobytes(), []).append(place)
    return [np.array(group) for group in places.values()]


def by_output(groups: Sequence[OutputGroup], values: Sequence[Any]) -> Array:
    """Each group's value for each of its outputs, along a new last axis."""
    owners = np.empty(sum(len(group.outputs) for group in groups), np.intp)
    for place, group in enumerate(groups):
        owners[group.outputs] = place
    return np.stack(np.broadcast_arrays(*values), axis=-1).take(owners, axis=-1)


def as_attribute(groups: Sequence[OutputGroup], values: Sequence[Any]) -> Any:
    """The groups' values as a user sees them. With a single group there is no axis for outputs."""
    return _array_or_float(by_output(groups, values) if len(groups) > 1 else values[0])


def read_field(fields: archive.Fields, name: str, *shapes: tuple[int, ...]) -> Any:
    array = arrays.as_real(fields[name], name)
    if shapes and array.shape not in shapes:
        raise ValueError(f"its {name} has the shape {array.shape}")
    return _array_or_float(array)


def _array_or_float(array: Any) -> Any:
    return arrays.frozen(array, np.float64) if np.ndim(array) else float(array)
