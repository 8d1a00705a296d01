"""A fitted Gaussian process."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from scipy.linalg import lapack

from .._exact.factorization import as_noise, more_noise
from .._linalg import dense
from .._model import FitInfo, KernelModel, archive
from .._native.types import Array
from .._runtime import arrays, memory
from .._runtime.alerts import AccuracyWarning, warn
from .._runtime.blas_limit import serial_blas
from .._runtime.frames import Names, by_name
from .._runtime.scalars import as_count, as_generator
from ..kernels import Kernel
from .exact import ExactPosterior
from .posterior import Posterior, harmonic_mean
from .variational import VariationalPosterior

#: A mean that misses its equations by more than this share of y's spread is not the one asked for.
_MISFIT = 1e-4
#: A posterior variance below this share of the prior's is rounding, and is not sampled.
_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False, repr=False)
class GaussianProcess:
    """A posterior over functions, made by :func:`fit_gp`. It is immutable.

    All that it predicts is of the function f, without the noise.

    Attributes
    ----------
    model : KernelModel
        The posterior mean.
    noise : float or ndarray of shape (m,)
        The variance of the noise, as given or learned.
    output_scales : float or ndarray of shape (k,)
        Output o has ``output_scales[o]**2`` times the kernel and the noise. They are 1 unless
        several outputs had both learned.
    log_likelihood : float
        Of all the training targets, at the best constant mean. With ``n_units`` it is a lower
        bound, and only an approximation once an update has added centres.
    jitter : float
        The most that had to be added to any row's noise.
    """

    __module__ = "rkhs_fast"  # pickles hold this name, which outlasts the private layout

    model: KernelModel
    noise: Any
    output_scales: Any
    log_likelihood: float
    jitter: float
    _posterior: Posterior

    def __repr__(self) -> str:
        noise = "one per row" if np.ndim(self.noise) else f"{self.noise:.6g}"
        return f"GaussianProcess({self.kernel}, noise={noise}, n_units={self.model.n_units})"

    @property
    def kernel(self) -> Kernel:
        """The prior covariance, with its learned parameters."""
        return self.model.kernel

    def predict(self, X: Any) -> Array:
        """The posterior mean, of shape (q,) or (q, k)."""
        return self.model.predict(X)

    def std(self, X: Any) -> Array:
        """The posterior standard deviation, shaped as :meth:`predict`, in bounded memory.

        It includes the doubt about a constant mean. That of a new observation is
        ``sqrt(std**2 + output_scales**2 * noise)``.
        """
        with serial_blas():
            variance = self._posterior.variance(self.model._queries(X))
        return np.asarray(np.multiply.outer(np.sqrt(variance), self.output_scales))

    def covariance(self, X: Any) -> Array:
        """The posterior covariance, of shape (q, q) or (q, q, k). Outputs are independent."""
        with serial_blas():
            C = self._posterior.covariance(self.model._queries(X))
        if not np.ndim(self.output_scales):
            return C
        memory.require(C.nbytes * len(self.output_scales), "the covariance", "Ask for fewer rows.")
        return np.asarray(np.multiply.outer(C, self.output_scales**2))

    def sample(self, X: Any, size: int, random_state: Any = 0) -> Array:
        """Draws of the function at the rows, of shape (size, q) or (size, q, k)."""
        size, rng = as_count(size, "size", at_least=0), as_generator(random_state)
        X, scales = self.model._queries(X), np.atleast_1d(self.output_scales)
        q, k = X.shape[0], len(scales)
        memory.require(8 * q * (2 * q + 3 * size * k), "the sample", "Ask for fewer rows or draws.")
        draws = np.zeros((size * k, q))
        if q:
            with serial_blas():
                least = _ROUNDING * self.kernel._diagonal(X).max()
                C = self._posterior.covariance(X)
                U, order, rank, _ = lapack.dpstrf(C.T, tol=least, overwrite_a=1)
                normal = rng.standard_normal((size * k, q))[:, :rank]
                draws[:, order - 1] = dense.matmul(normal, np.triu(U[:rank]))
        draws = draws.reshape(size, k, q).transpose(0, 2, 1) * scales
        return np.asarray(draws.reshape(size, q, *np.shape(self.output_scales)) + self.predict(X))

    def updated(self, X_more: Any, y_more: Any, *, noise: Any = None) -> "GaussianProcess":
        """The process given k more rows, with the same kernel. This one stays as it is.

        It takes O(m^2 k) time. With ``n_units`` it may add centres, and takes O(n^2 (n + k)).

        Parameters
        ----------
        X_more : array-like of shape (k, d)
        y_more : array-like of shape (k,), or with the columns that y had
        noise : float or array-like of shape (k,), optional
            By default that of the other rows, if it is one number.
        """
        X = self.kernel._points(self.model._ordered(X_more, "X_more"), "X_more")
        arrays.check_features(X, "X_more", self.model.centers.shape[1], "the process")
        y_more = by_name(y_more, self.model.target_names, "y_more")
        y = arrays.as_columns(y_more, "y_more", count := X.shape[0], "X_more")
        if y.shape[1:] != (outputs := np.shape(self.output_scales)):
            raise ValueError(f"y_more must have shape {(count, *outputs)}, got {y.shape}")
        more, joint = more_noise(np.asarray(self.noise), self._posterior.m, noise, count)
        if not count:
            return self
        with serial_blas():
            posterior = self._posterior.extended(X, arrays.clean(arrays.as_matrix(y)), more)
            info = cast(FitInfo, self.model.info)
            found = process(posterior, joint, self.output_scales, info.stop_reason, info.n_iter)
        return found._named(self.model.feature_names, self.model.target_names)

    def _named(self, features: Names, targets: Names) -> "GaussianProcess":
        return replace(self, model=self.model._named(features, targets))

    def save(self, path: archive.File) -> None:
        """Write a file that :func:`load` reads, as :meth:`KernelModel.save` does.

        An exact process stores its training rows, and factors them again when first it must.
        """
        archive.write(path, "gp", self.model._saved() | {"gp": self._saved()})

    def _saved(self) -> dict[str, Any]:
        names = "noise", "output_scales", "log_likelihood", "jitter"
        return {name: getattr(self, name) for name in names} | self._posterior.saved()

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
        def read(name: str, *shapes: tuple[int, ...]) -> Any:
            array = arrays.as_real(fields[name], name)
            if array.shape not in shapes:
                raise ValueError(f"its {name} has the shape {array.shape}")
            return _plain(array)

        kind = ExactPosterior if "y" in fields else VariationalPosterior
        if model.info is None:
            raise ValueError("it has no info")
        posterior = kind.restored(model, model.info.intercept, read)
        return cls(
            model,
            _plain(as_noise(fields["noise"], posterior.m)),
            read("output_scales", model.weights.shape[1:]),
            read("log_likelihood", ()),
            read("jitter", ()),
            posterior,
        )


def process(
    posterior: Posterior, noise: Array, scales: Any, stop_reason: str, n_iter: int
) -> GaussianProcess:
    """`noise` is as asked for, and `scales` has the shape of a row of y."""
    posterior, used, residual = posterior.checked(noise, _MISFIT)
    jitter = float((used - noise).max())
    if residual > _MISFIT:
        warn(
            f"K + diag(noise) is singular to working precision, and with a jitter of {jitter:.1e} "
            f"the mean misses its equations by {residual:.1e} of y's spread. Rows that are "
            'equal or close have different y: use more noise, or noise="auto".',
            AccuracyWarning,
        )
    weights, intercept, squares = posterior.fit
    reg, outputs = harmonic_mean(noise) / posterior.m, np.shape(scales)
    info = FitInfo(
        loss="square",
        reg=reg,
        effective_reg=reg,
        intercept=posterior.has_intercept,
        max_norm=None,
        weighted=bool(noise.min() < noise.max()),
        objective=reg * float(squares.sum()),
        converged=stop_reason in ("tolerance", "rounding") and residual <= _MISFIT,
        stop_reason=stop_reason if residual <= _MISFIT else "unproved",
        n_iter=n_iter,
        solver="cholesky",
        rank=len(weights),
        jitter=harmonic_mean(used) / posterior.m - reg if jitter else 0.0,
        residual=residual,
    )
    weights, intercept = weights.reshape(-1, *outputs), intercept.reshape(outputs)
    model = KernelModel(posterior.kernel, posterior.centers, weights, intercept, info=info)
    evidence = posterior.evidence(np.atleast_1d(scales) ** 2)
    return GaussianProcess(model, _plain(noise), _plain(scales), evidence, jitter, posterior)


def _plain(array: Any) -> Any:
    return arrays.frozen(array, np.float64) if np.ndim(array) else float(array)
