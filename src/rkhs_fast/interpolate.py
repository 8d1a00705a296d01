"""A drop-in for SciPy's ``RBFInterpolator``."""

import warnings
from itertools import chain, combinations_with_replacement
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy.spatial import KDTree

from ._api import fit_exact, fit_local
from ._local.process import weights_and_reg
from ._model import Model
from ._model.polynomial import monomial_count
from ._native.types import Array
from ._runtime import frames
from ._runtime.arrays import as_array, as_real, clean, distinct_rows, frozen
from ._runtime.blas_limit import serial_blas
from ._runtime.scalars import as_choice, as_count, as_number
from ._solvers.interpolation import from_neighbours, solve_interpolant
from .kernels import Gaussian, InverseMultiquadric, Kernel, Multiquadric, Polyharmonic
from .kernels._scaling import spreads

__all__ = ["RBFInterpolator"]

#: Each of SciPy's functions, with an epsilon of 1.
_KERNELS: dict[str, Kernel] = {
    "linear": Polyharmonic(1),
    "thin_plate_spline": Polyharmonic(2),
    "cubic": Polyharmonic(3),
    "quintic": Polyharmonic(5),
    "multiquadric": Multiquadric(),
    "inverse_multiquadric": InverseMultiquadric(),
    "inverse_quadratic": InverseMultiquadric(power=1),
    "gaussian": Gaussian.from_gamma(1),
}


class RBFInterpolator:
    """Radial basis function interpolation of scattered points, as in SciPy's class of this name.

    Parameters
    ----------
    y : array-like of shape (m, n_dims)
        The points.
    d : array-like of shape (m, ...)
        The values there, which may be complex.
    neighbors : int, optional
        Interpolate each query from only this many of the nearest points. The result is then not
        continuous.
    smoothing : float, array-like of shape (m,) or "auto"
        It is added to the diagonal of the kernel's matrix, and 0 gives the values exactly. "auto"
        chooses it by the error on left-out points.
    kernel : str
        "linear", "thin_plate_spline", "cubic", "quintic", "multiquadric", "inverse_multiquadric",
        "inverse_quadratic" or "gaussian".
    epsilon : float, optional
        It multiplies the distances. Only the first four kernels have a default, which is 1.
    degree : int, optional
        The degree of the added polynomial, or -1 for none. By default it is the least that the
        kernel needs, and at least 0.
    method : "exact" or "local"
        "local" is :func:`rkhs_fast.fit_local`. It is continuous, takes time and memory that are
        linear in the points, and evaluates much faster than ``neighbors``.

    Attributes
    ----------
    y, d, d_shape, d_dtype, neighbors, smoothing, epsilon, powers, kernel
        As in SciPy. After "auto", ``smoothing`` holds the value chosen.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the points do not determine the polynomial, or without smoothing if a point has two
        values.

    Examples
    --------
    >>> spline = RBFInterpolator([[0.0], [1.0], [2.0]], [0.0, 1.0, 0.0], kernel="cubic")
    >>> spline([[0.5]]).round(4), spline.gradient([[0.5]]).round(4)
    (array([0.6875]), array([[1.125]]))
    """

    def __init__(
        self,
        y: Any,
        d: Any,
        neighbors: Any = None,
        smoothing: Any = 0.0,
        kernel: str = "thin_plate_spline",
        epsilon: float | None = None,
        degree: int | None = None,
        *,
        method: str = "exact",
    ) -> None:
        self._names, self.y = frames.names_of(y, "y"), frozen(_as_points(y, "y"))
        m, d = len(self.y), as_array(d, "d")
        if d.shape[:1] != (m,):
            raise ValueError(f"Expected the first axis of `d` to have length {m}.")
        self.d_shape, self.d_dtype = (
            d.shape[1:],
            np.complex128 if d.dtype.kind == "c" else np.float64,
        )
        self.d = as_real(np.array(d, self.d_dtype, order="C").reshape(m, -1).view(float), "d")
        if (name := str(kernel).lower()) not in _KERNELS:
            raise ValueError(f"`kernel` must be one of {set(_KERNELS)}.")
        if epsilon is None and not isinstance(_KERNELS[name], Polyharmonic):
            raise ValueError(f"`epsilon` must be specified for the kernel {name!r}.")
        self.kernel, self.epsilon = (
            name,
            1.0 if epsilon is None else as_number(epsilon, "epsilon", above=0),
        )
        self._kernel = _KERNELS[name]._rescaled(_KERNELS[name]._scale / self.epsilon)
        self._degree = _as_degree(degree, name)
        self.neighbors = (
            None if neighbors is None else as_count(int(min(neighbors, m)), "neighbors")
        )
        if (self.neighbors or m) < (size := monomial_count(self.y.shape[1], self._degree)) or not m:
            raise ValueError(
                f"At least {max(size, 1)} data points are required when `degree` is {self._degree} "
                f"and the number of dimensions is {self.y.shape[1]}."
            )
        if as_choice(method, "method", ("exact", "local")) == "local" and neighbors is not None:
            raise ValueError(
                'neighbors and method="local" are two ways to approximate; pass only one'
            )
        self._model: Model | None = None
        with serial_blas():
            self._fit(smoothing, is_local=method == "local")

    @property
    def powers(self) -> Array:
        """The exponents of each of the polynomial's monomials."""
        features = range(d := self.y.shape[1])
        monomials = (combinations_with_replacement(features, k) for k in range(self._degree + 1))
        return np.array([[m.count(j) for j in features] for m in chain(*monomials)], int).reshape(
            -1, d
        )

    def __call__(self, x: Any) -> Array:
        """The interpolant's values.

        Parameters
        ----------
        x : array-like of shape (q, n_dims)

        Returns
        -------
        ndarray of shape (q, ...)
        """
        values = self._evaluated(x, gradient=False)
        return values.view(self.d_dtype).reshape(len(values), *self.d_shape)

    def gradient(self, x: Any) -> Array:
        """The interpolant's gradient.

        Parameters
        ----------
        x : array-like of shape (q, n_dims)

        Returns
        -------
        ndarray of shape (q, ..., n_dims)
        """
        slopes = clean(self._evaluated(x, gradient=True).transpose(0, 2, 1)).view(self.d_dtype)
        return slopes.transpose(0, 2, 1).reshape(len(slopes), *self.d_shape, self.y.shape[1])

    def _fit(self, smoothing: Any, *, is_local: bool) -> None:
        m, is_near = len(self.y), (self.neighbors or np.inf) < len(self.y)
        if isinstance(smoothing, str):
            as_choice(smoothing, "smoothing, if not numbers,", ["auto"])
            # The outputs share one smoothing, so each has an equal say whatever its units.
            is_single = self.d.shape[1] == 1
            y = self.d if is_single else self.d / spreads(self.d)
            model = self._fitted(
                fit_local if is_local or is_near else fit_exact, self.y, y, reg="auto"
            )
            self.smoothing = smoothing = np.full(m, m * model.info.reg)
            if is_single and not is_near:
                self._model = model
                return
        if np.shape(smoothing := as_real(smoothing, "smoothing")) not in ((), (m,)):
            raise ValueError(f"Expected `smoothing` to be a scalar or have shape ({m},).")
        self.smoothing = np.full(m, smoothing, np.float64)
        kept = _without_copies(self.y, self.d, self.smoothing)
        X, y, noise = self.y[kept], self.d[kept], self.smoothing[kept]
        if is_local:
            as_number(noise.min(), 'smoothing, with method="local",', at_least=0)
            weight, reg = weights_and_reg(noise)
            self._model = self._fitted(fit_local, X, y, reg=reg, sample_weight=weight)
        elif (self.neighbors or np.inf) < len(X):
            self._near = KDTree(X, balanced_tree=False), y, noise
        else:
            self._model = solve_interpolant(self._kernel, X, y, noise, self._degree)

    def _fitted(self, fit: Any, X: Array, y: Array, **options: Any) -> Any:
        if self._degree < self._kernel._trend_degree:
            raise ValueError(
                f'for the kernel {self.kernel!r}, smoothing="auto" and method="local" need a '
                f"degree of {self._kernel._trend_degree} or more"
            )
        trend = "auto" if self._degree < 0 else self._degree
        return fit(
            X, y, self._kernel, intercept=self._degree >= 0, trend=trend, progress=False, **options
        )

    def _evaluated(self, x: Any, *, gradient: bool) -> Array:
        x = _as_points(frames.by_name(x, self._names, "x"), "x")
        if x.shape[1] != self.y.shape[1]:
            raise ValueError(f"Expected the second axis of `x` to have length {self.y.shape[1]}.")
        if self._model is not None:
            return (self._model.predict_gradient if gradient else self._model.predict)(x)
        assert self.neighbors is not None
        with serial_blas():
            return from_neighbours(
                self._kernel, *self._near, self._degree, self.neighbors, x, gradient=gradient
            )


def _as_points(points: Any, name: str) -> Array:
    if (found := as_array(points, name)).ndim != 2:
        raise ValueError(f"`{name}` must be a 2-dimensional array.")
    return clean(as_real(found, name))


def _as_degree(degree: Any, name: str) -> int:
    least = _KERNELS[name]._trend_degree
    if (degree := max(least, 0) if degree is None else int(degree)) < -1:
        raise ValueError("`degree` must be at least -1.")
    if -1 < degree < least:
        warnings.warn(
            f"`degree` should not be below {least} for the kernel {name!r}, unless it is -1. The "
            "interpolant may then not be unique.",
            stacklevel=3,
        )
    return int(degree)


def _without_copies(X: Array, y: Array, noise: Array) -> Array:
    """A mask of the rows to keep. Without noise, a copy of a point would make K singular."""
    exact, kept = np.flatnonzero(noise == 0), noise != 0
    first, group = distinct_rows(X[exact])
    if len(others := np.flatnonzero((y[exact] != y[exact[first[group]]]).any(axis=1))):
        pair = sorted(exact[[first[group[others[0]]], others[0]]].tolist())
        raise LinAlgError(
            f"Singular matrix. The points {pair[0]} and {pair[1]} are the same, but their values "
            'differ. Pass a positive smoothing, or smoothing="auto".'
        )
    kept[exact[first]] = True
    return np.asarray(kept)
