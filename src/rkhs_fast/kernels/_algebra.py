"""The algebra of kernels: sums, products, multiples, and maps of the features.

`Kernel` supplies the operators, which build a tree. Each inner node is a subclass of `Nested`. That
class does the traversals, so a subclass only says how to combine the results of its parts.
"""

import math
import numbers
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .._native.types import Array, Points, Profile
from .._runtime import arrays, threads
from .._runtime.deferred import cached_property, linalg
from .._runtime.scalars import as_number
from ._base import DIAGONAL_ROWS, BaseKernel, as_features, as_kernel
from ._columns.formula import Step, combine, pop
from ._columns.maps import Globe, Map, Projection, Selection, origin_of
from ._gram import gram
from ._tree import fold, walk

#: In a message, a matrix with more entries than this is shown by its shape.
_MAX_SHOWN_ENTRIES = 16


class Kernel(BaseKernel):
    """The base of all kernels. ``kernel(X, Z)`` is ``gram(kernel, X, Z)``.

    ``k1 + k2``, ``k1 * k2``, ``2.5 * k`` and ``k.on(features)`` are kernels too.
    """

    __array_ufunc__ = None  # so that NumPy's numbers leave `number * kernel` to the kernel

    def __call__(self, X: Any, Z: Any = None) -> Any:
        """The matrix of kernel values between the rows of X and of Z; see :func:`rkhs_fast.gram`.

        Two vectors are two points, as scikit-learn's ``pairwise_kernels`` passes them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, d), or (d,)
        Z : array-like or sparse matrix of shape (n, d), or (d,), optional
            By default X.

        Returns
        -------
        ndarray of shape (m, n), or float
        """
        if all(isinstance(each, np.ndarray) and each.ndim == 1 for each in (X, Z)):
            return float(gram(self, X[None], Z[None])[0, 0])
        return gram(self, X, Z)

    def diag(self, X: Any) -> Array:
        """K(x, x) for each row, without the rest of the matrix.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)
            float32 if X is, else float64.
        """
        X = self._points(X, "X")
        return self._diagonal(X).astype(arrays.precision(X), copy=False)

    def __add__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, numbers.Real):
            return Sum(self, Constant(other)) if other else self
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: float) -> "Kernel":
        if isinstance(other, numbers.Real):
            return Sum(Constant(other), self) if other else self  # the built-in sum starts at 0
        return NotImplemented

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else self.__rmul__(other)

    def __rmul__(self, other: float) -> "Kernel":
        return Amplified(self, other)

    def on(self, features: Any) -> "Kernel":
        """Return the kernel that sees only some columns of its inputs.

        Parameters
        ----------
        features : int, sequence of int, slice or boolean mask
            The columns, counted from 0. A slice needs a stop.

        Returns
        -------
        Restricted

        Examples
        --------
        >>> import rkhs_fast as rf
        >>> rf.Linear().on([1])([[9.0, 2.0]], [[9.0, 3.0]])
        array([[6.]])
        """
        return Restricted(self, features)

    def _unmapped(self) -> tuple["Kernel", Array | None]:
        """A `Transformed` kernel's inner kernel and matrix. Any other returns itself and None."""
        return self, None

    @classmethod
    def _rebuilt(cls, flat: list[Any]) -> "Kernel":
        """The inverse of `Nested._flat`.

        Pickles hold this method's name. It belongs to a public class so that they need not name a
        private module.
        """
        stack: list[Kernel] = []
        for entry in flat:
            if not isinstance(entry, Kernel):
                kind, fields = entry
                entry = kind(*pop(stack, len(kind._parts)), **fields)
            stack.append(entry)
        return stack[0]


class Nested(Kernel):
    """A kernel that is built from other kernels, its parts.

    A subclass must be a dataclass without `eq` and `repr`, since the generated methods would
    recurse.
    """

    #: The operation of its `Step` in a formula.
    _operation: ClassVar[str]

    def __post_init__(self) -> None:
        for name in self._parts:
            as_kernel(getattr(self, name), name)

    @property
    def _factor(self) -> float:
        """The amplitude of this kernel's step in a formula."""
        return 1.0

    @abstractmethod
    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        """This kernel's repr, from the repr and the precedence of each part."""

    @abstractmethod
    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        """`_lipschitz`, from the `_lipschitz` and the `_diagonal_bound` of each part."""

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        """`_lengths`, from those of each part."""
        return np.asarray(np.min(parts, axis=0))

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        """`_log_transform`, from that of each part."""
        raise self._no_transform()

    def _width(self, d: int) -> int:
        """The number of features that the parts see, when this kernel is given d."""
        return d

    def _checked_for_parts(self, X: Points, name: str) -> Points:
        """Refuse an X that this kernel cannot map. Return a stand-in for what the parts see."""
        return X

    def _leaves(self) -> Iterator[Kernel]:
        return (kernel for kernel, _ in walk(self) if not kernel._parts)

    def _fold(self, leaf: Callable[[Any], Any], whole: Callable[[Any, list[Any]], Any]) -> Any:
        """Fold the tree, with `leaf(kernel)` at the leaves and `whole(kernel, results)` above."""
        return fold(walk(self), lambda k, _, parts: whole(k, parts) if parts else leaf(k))

    def _widths(self, d: int) -> list[tuple[Any, int]]:
        """A `walk` whose contexts are the numbers of features that each kernel is given."""
        return walk(self, d, lambda whole, _, width: whole._width(width))

    @property
    def _thread_safe(self) -> bool:
        return all(leaf._thread_safe for leaf in self._leaves())

    @cached_property
    def _trusted(self) -> bool:
        return all(leaf._trusted for leaf in self._leaves())

    @cached_property
    def _differentiable(self) -> bool:
        return all(leaf._differentiable for leaf in self._leaves())

    @property
    def _has_cusp(self) -> bool:
        return any(leaf._has_cusp for leaf in self._leaves())

    @cached_property
    def _trend_degree(self) -> int:
        return int(
            self._fold(lambda leaf: leaf._trend_degree, lambda k, parts: k._joint_degree(parts))
        )

    def _joint_degree(self, parts: list[int]) -> int:
        """`_trend_degree`, from those of the parts. It raises if no trend makes them definite."""
        return max(parts)

    def _check_rows(self, X: Points) -> None:
        if not any(isinstance(kernel, Spherical) for kernel, _ in walk(self)):
            return

        def enter(whole: Nested, _: str, points: Points) -> Points:
            if isinstance(whole, Spherical) and (worst := abs(points[:, 1]).max()) > 90:
                raise ValueError(
                    "Spherical takes a longitude and then a latitude in degrees, but X has a "
                    f"latitude of size {worst:g}; the two may be swapped"
                )
            return points if (function := whole._map(points)) is None else function(points)

        walk(self, X, enter)

    def _combined(self, parts: list[Any]) -> Any:
        return combine(self._operation, self._factor, parts)

    @cached_property
    def _diagonal_bound(self) -> float:
        return float(self._fold(lambda leaf: leaf._diagonal_bound, Nested._combined))

    @property
    def _lipschitz(self) -> float:
        def whole(kernel: Nested, parts: list[tuple[float, float]]) -> tuple[float, float]:
            constants, diagonals = map(list, zip(*parts, strict=True))
            return kernel._joint_lipschitz(constants, diagonals), kernel._combined(diagonals)

        return float(self._fold(lambda leaf: (leaf._lipschitz, leaf._diagonal_bound), whole)[0])

    def _lengths(self, d: int) -> Array:
        def visit(kernel: Any, d: int, parts: list[Array]) -> Array:
            return np.asarray(kernel._joint_lengths(d, parts) if parts else kernel._lengths(d))

        return fold(self._widths(d), visit)

    def _dimension(self, d: int) -> float:
        def visit(kernel: Any, d: int, parts: list[float]) -> Any:
            size = combine(kernel._operation, 1, parts) if parts else kernel._dimension(d)
            return size if size < 2**63 else math.inf  # a larger integer may not fit a float

        return fold(self._widths(d), visit)

    def _log_transform(self, frequencies: Array) -> Array:
        return np.asarray(
            self._fold(
                lambda leaf: leaf._log_transform(frequencies),
                lambda kernel, parts: kernel._joint_log_transform(parts),
            )
        )

    def _points(self, X: Any, name: str) -> Points:
        X = arrays.as_points(X, name, numeric=self._trusted)
        # Numeric data is checked by now, so the parts need only its shape. Other data, such as
        # strings, must be checked by each part, in the columns that the part sees.
        if (is_numeric := X.dtype.kind in "fiub") and X.shape[1] in self._checked_widths:
            return X
        start = np.empty((0, X.shape[1])) if is_numeric else X

        def enter(whole: Nested, _: str, seen: tuple[Points, str]) -> tuple[Points, str]:
            inner = whole._checked_for_parts(*seen)
            return seen if inner is seen[0] else (inner, f"the mapped {name}")

        for kernel, seen in walk(self, (start, name), enter):
            if not kernel._parts:
                kernel._check_part(*seen)
        if is_numeric:
            self._checked_widths.add(X.shape[1])
        return X

    @cached_property
    def _checked_widths(self) -> set[int]:
        """The numbers of features that the parts have been found to take."""
        return set()

    def _diagonal(self, X: Points) -> Array:
        if math.isfinite(self._diagonal_bound):
            return np.full(X.shape[0], self._diagonal_bound)

        def enter(whole: Nested, _: str, points: Points) -> Points:
            function = whole._map(points)
            return points if function is None else function(points)

        def visit(kernel: Any, points: Points, parts: list[Array]) -> Any:
            return kernel._combined(parts) if parts else kernel._diagonal(points)

        diagonal = np.empty(X.shape[0])
        with np.errstate(over="ignore"):
            for rows in threads.slices(X.shape[0], DIAGONAL_ROWS):
                diagonal[rows] = fold(walk(self, X[rows], enter), visit)
        if not np.isfinite(diagonal).all():
            raise ValueError(f"{self} overflows on these points; use smaller amplitudes")
        return diagonal

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        return [Step(self._operation, self._factor, view)]

    def _flat(self) -> list[Any]:
        """The kernels in post-order: a leaf as it is, and any other as its class and own fields."""
        return [(type(k), k._own_fields()) if k._parts else k for k, _ in walk(self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel._rebuilt, (self._flat(),)

    def _key(self) -> tuple[Any, ...]:
        return tuple(
            (type(k), *map(_comparable, k._own_fields().values())) if k._parts else k
            for k, _ in walk(self)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Nested) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def _formula(self, brief: bool) -> str:
        text, _ = self._fold(
            lambda leaf: (repr(leaf), leaf._precedence),
            lambda kernel, parts: (kernel._joint_formula(parts, brief), kernel._precedence),
        )
        return str(text)

    def __repr__(self) -> str:
        return self._formula(brief=False)

    def __str__(self) -> str:
        return self._formula(brief=True)


@dataclass(frozen=True)
class Constant(Kernel):
    """The kernel that has the same value for every pair of points.

    As a term of a sum, it acts as a penalised intercept.

    Parameters
    ----------
    value : float
        It must be positive.
    """

    value: float = 1.0
    _differentiable = True
    _lipschitz = 0.0

    def __post_init__(self) -> None:
        self._set("value", as_number(self.value, "value", above=0))

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def _diagonal_bound(self) -> float:
        return self.value

    def _lengths(self, d: int) -> Array:
        return np.full(d, math.inf)

    def _dimension(self, d: int) -> float:
        return 1

    def _points(self, X: Any, name: str) -> Points:
        return arrays.as_points(X, name)

    def _check_part(self, X: Points, name: str) -> None:
        """It reads no entry, so beside a CustomKernel it takes data of any kind."""

    def _diagonal(self, X: Points) -> Array:
        return np.full(X.shape[0], self.value)

    def _steps(self, view: int, Z: Points, dtype: np.dtype[Any]) -> list[Step]:
        return [Step("constant", self.value)]


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Nested):
    """The sum of two kernels, ``k1 + k2``.

    Parameters
    ----------
    k1, k2 : Kernel

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.Linear() + 2 * rf.Gaussian().on([0])
    Linear(length_scale=1.0) + 2.0 * Gaussian(length_scale=1.0).on([0])
    """

    k1: Kernel
    k2: Kernel
    _parts, _operation, _precedence = ("k1", "k2"), "add", 0

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{parts[0][0]} + {bracketed(parts[1], self._precedence + 1)}"

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        return math.hypot(*constants)

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        return np.asarray(np.logaddexp(parts[0], parts[1]))


@dataclass(frozen=True, eq=False, repr=False)
class Completed(Sum):
    """A conditionally positive definite kernel, plus a polynomial one that makes it definite.

    Fits make such a kernel for their own rows, and a local model keeps it. The polynomials are
    among those of the fit's trend, so the exact model is the same as with ``k1`` alone.

    Parameters
    ----------
    k1, k2 : Kernel
    """

    _precedence = 2

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"Completed({parts[0][0]}, {parts[1][0]})"

    def _joint_degree(self, parts: list[int]) -> int:
        return -1


@dataclass(frozen=True, eq=False, repr=False)
class Product(Nested):
    """The product of two kernels, ``k1 * k2``, entry by entry.

    Parameters
    ----------
    k1, k2 : Kernel
    """

    k1: Kernel
    k2: Kernel
    _parts, _operation, _precedence = ("k1", "k2"), "multiply", 1

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        first, second = (bracketed(part, self._precedence + i) for i, part in enumerate(parts))
        return f"{first} * {second}"

    def _joint_degree(self, parts: list[int]) -> int:
        if max(parts) >= 0:
            raise ValueError(
                f"{self} has a conditionally positive definite factor, so it defines no norm. Such "
                "a kernel can be added to others, or multiplied by a number."
            )
        return -1

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        # This is the product rule. A bounded K(x, x) is the same at every x, so no cross term
        # remains. The `and` keeps 0 * inf from giving NaN.
        pairs = zip(constants, reversed(diagonals), strict=True)
        return math.hypot(*(L and L * math.sqrt(diagonal) for L, diagonal in pairs))


@dataclass(frozen=True, eq=False, repr=False)
class Amplified(Nested):
    """A multiple of a kernel, ``amplitude * kernel``.

    Parameters
    ----------
    kernel : Kernel
    amplitude : float
        It must be positive. It multiplies K itself, so it is a variance and not a standard
        deviation.
    """

    kernel: Kernel
    amplitude: float
    _parts, _operation, _precedence = ("kernel",), "amplify", 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("amplitude", as_number(self.amplitude, "amplitude", above=0))

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("amplitude",)

    @property
    def _factor(self) -> float:
        return self.amplitude

    @property
    def _radial(self) -> Profile | None:
        return None if self.kernel._parts else self.kernel._radial

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{self.amplitude!r} * {bracketed(parts[0], self._precedence + 1)}"

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        return math.sqrt(self.amplitude) * constants[0]

    def _joint_log_transform(self, parts: list[Array]) -> Array:
        return parts[0] + math.log(self.amplitude)


@dataclass(frozen=True, eq=False, repr=False)
class Restricted(Nested):
    """A kernel of only some columns of the inputs, ``kernel.on(features)``.

    Parameters
    ----------
    kernel : Kernel
    features : int, sequence of int, slice or boolean mask
        The columns that `kernel` sees, in that order. They count from 0, and a slice needs a stop.
    """

    kernel: Kernel
    features: Any
    _parts, _operation = ("kernel",), "map"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("features", as_features(self.features))

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"{bracketed(parts[0], self._precedence)}.on({list(self.features)})"

    def _width(self, d: int) -> int:
        return len(self.features)

    def _checked_for_parts(self, X: Points, name: str) -> Points:
        if (last := max(self.features)) >= X.shape[1]:
            raise ValueError(
                f"features holds the column {last}, but {name} has {X.shape[1]} features"
            )
        return arrays.taken(X, self.features)

    def _map(self, Z: Points) -> Map:
        return Selection(self.features)

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        lengths = np.full(d, math.inf)
        np.minimum.at(lengths, list(self.features), parts[0])
        return lengths

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        # A column that is taken c times stretches distances by up to sqrt(c).
        return math.sqrt(max(Counter(self.features).values())) * constants[0]


@dataclass(frozen=True, eq=False, repr=False)
class Transformed(Nested):
    """A kernel of linearly mapped inputs, ``kernel(x @ matrix, z @ matrix)``.

    Parameters
    ----------
    kernel : Kernel
    matrix : array-like of shape (d, r)
        It has one row per feature, and `kernel` sees r features. Its entries are among the
        ``parameters`` as they are, and not as logarithms.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> kernel = rf.Transformed(rf.Gaussian(), [[1.0], [-1.0]])
    >>> kernel([[0.0, 0.0]], [[5.0, 5.0], [1.0, 0.0]]).round(4)
    array([[1.    , 0.6065]])
    """

    kernel: Kernel
    matrix: Any
    _parts, _operation = ("kernel",), "map"

    def __post_init__(self) -> None:
        super().__post_init__()
        matrix = arrays.as_real(self.matrix, "matrix")
        if matrix.ndim != 2 or matrix.size == 0:
            raise ValueError(
                f"matrix must have one row per feature and some columns, got shape {matrix.shape}"
            )
        # Adding 0 makes a copy without -0.0, so that equal matrices have equal bytes.
        self._set("matrix", arrays.clean(matrix) + 0.0)
        self.matrix.flags.writeable = False

    @property
    def _learned(self) -> tuple[str, ...]:
        return ("matrix",)

    def _encoded(self, name: str) -> Array:
        return np.asarray(self.matrix.ravel())

    def _decoded(self, name: str, entries: Array) -> Array:
        return entries.reshape(self.matrix.shape)

    def _unmapped(self) -> tuple[Kernel, Array]:
        return self.kernel, self.matrix

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        d, r = self.matrix.shape
        short = brief and self.matrix.size > _MAX_SHOWN_ENTRIES
        return f"Transformed({parts[0][0]}, {f'<{d} x {r}>' if short else self.matrix.tolist()})"

    def _width(self, d: int) -> int:
        return int(self.matrix.shape[1])

    def _checked_for_parts(self, X: Points, name: str) -> Points:
        if X.shape[1] != len(self.matrix):
            raise ValueError(
                f"matrix has {len(self.matrix)} rows, but {name} has {X.shape[1]} features; it "
                "needs one row per feature"
            )
        arrays.as_real(X, name)
        return np.empty((0, self.matrix.shape[1]))

    def _map(self, Z: Points) -> Map:
        stationary = math.isfinite(self.kernel._diagonal_bound)
        return Projection(self.matrix, origin_of(Z) if stationary else None)

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(1 / np.hypot.reduce(self.matrix / parts[0], axis=1, initial=0))

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        stretch = float(linalg.svdvals(self.matrix)[0])
        return stretch and stretch * constants[0]


@dataclass(frozen=True, eq=False, repr=False)
class Spherical(Nested):
    """A kernel of places on the globe, which are given as longitude and latitude in degrees.

    ``kernel`` sees each place as a point on the unit sphere, so its distances are chords. A length
    scale is in radii of the sphere: 100 km on the Earth is 100 / 6371.

    Parameters
    ----------
    kernel : Kernel
        It sees three features, so it should have one length scale.

    Examples
    --------
    >>> import rkhs_fast as rf
    >>> rf.Spherical(rf.Gaussian(0.1))([[180, 0], [20, 90]], [[-180, 0], [99, 90]]).round(4)
    array([[1., 0.],
           [0., 1.]])
    """

    kernel: Kernel
    _parts, _operation = ("kernel",), "map"

    def _joint_formula(self, parts: list[tuple[str, int]], brief: bool) -> str:
        return f"Spherical({parts[0][0]})"

    def _joint_degree(self, parts: list[int]) -> int:
        if parts[0] > 0:
            raise ValueError(
                f"{self} would need a polynomial trend on the sphere, which no fit has. Use a "
                "Matern kernel, Multiquadric or Polyharmonic(1)."
            )
        return parts[0]

    def _width(self, d: int) -> int:
        return 3

    def _checked_for_parts(self, X: Points, name: str) -> Points:
        if X.shape[1] != 2:
            raise ValueError(
                f"Spherical takes a longitude and a latitude, but {name} has {X.shape[1]} "
                "features; choose two with .on"
            )
        arrays.as_real(X, name)
        return np.empty((0, 3))

    def _map(self, Z: Points) -> Map:
        return Globe()

    def _joint_lengths(self, d: int, parts: list[Array]) -> Array:
        return np.full(2, math.degrees(parts[0].min()))

    def _joint_lipschitz(self, constants: list[float], diagonals: list[float]) -> float:
        return math.radians(constants[0])


def _comparable(value: Any) -> Any:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def bracketed(part: tuple[str, int], precedence: int) -> str:
    """A part's formula, as an operand that must bind at least this tightly."""
    return part[0] if part[1] >= precedence else f"({part[0]})"
