"""Validation of the caller's arrays, and small operations on dense or sparse points.

Validation never changes the caller's data, and never copies a dense numeric array. Throughout,
`name` is what an error message calls the argument.
"""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._native.types import Array, Points
from . import threads
from .deferred import is_sparse, sparse

FLOAT32: np.dtype[Any] = np.dtype(np.float32)
FLOAT64: np.dtype[Any] = np.dtype(np.float64)
#: A large array is examined this many entries at a time.
_BLOCK_ENTRIES = 1 << 20
#: Sorting up to this many rows is quick enough not to keep Ctrl-C waiting.
_MAX_UNINTERRUPTED_SORT = 1 << 18
#: More rows than this are told apart by their hashes.
_MIN_HASHED_ROWS = 2048
#: This odd number, 2^64 over the golden ratio, mixes the bits of a hash.
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
#: A sparse matrix with more features than this for each stored entry is worth narrowing.
_MAX_FEATURES_PER_ENTRY = 4
_LISTS = (list, tuple)


def is_lazy(value: Any) -> bool:
    """Whether this is a Dask collection. An xarray over NumPy has the method, but no chunks."""
    return hasattr(type(value), "__dask_graph__") and getattr(value, "chunks", ()) is not None


def is_dense(X: Points) -> bool:
    return isinstance(X, np.ndarray)


def as_array(value: Any, name: str) -> Array:
    """The value as a plain NumPy array of any dtype."""
    if type(value) is np.ndarray:
        return value
    if value is None:
        raise TypeError(f"{name} must hold numbers, got None")
    if is_lazy(value):
        raise TypeError(
            f"{name} is a Dask collection, which this call would have to load whole. "
            f"Pass {name}.compute() if it fits in memory. fit_units, UnitObjective, certify, "
            "matvec and predict read a Dask X a chunk at a time."
        )
    if is_sparse(value):
        raise TypeError(f"{name} must be dense, got a sparse matrix; pass {name}.toarray()")
    check_unmasked(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error


def check_unmasked(value: Any, name: str, within: tuple[int, ...] = ()) -> None:
    """Refuse masked entries, because conversion to an array would silently drop the mask.

    The rows and entries of a list may be masked arrays too. `within` is the index of `value` in the
    lists that enclose it.
    """
    if "numpy.ma" not in sys.modules:  # then nothing is masked; importing it would be slow
        return
    if isinstance(value, _LISTS):
        entries = chain(value, chain.from_iterable(row for row in value if isinstance(row, _LISTS)))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, entries))):
            for index, row in enumerate(value):
                check_unmasked(row, name, (*within, index))
    elif np.ma.is_masked(value):
        place = _subscript([*within, *np.argwhere(np.ma.getmaskarray(value))[0]])
        raise ValueError(f"{name} is masked at {name}{place}; fill or drop the masked entries")


def as_real(value: Any, name: str) -> Array:
    """An array of finite real numbers, in whatever dtype it came."""
    array = as_array(value, name)
    if array.dtype.kind not in "fiub":
        array = _from_objects(array, name)
    if array.dtype.kind == "f":
        _check_finite(array, name)
    return array


def as_points(X: Any, name: str, *, numeric: bool = True) -> Points:
    """A matrix with one point per row, dense or sparse."""
    if type(X) is not np.ndarray and is_sparse(X):
        X = _as_csr(X, name)
    else:
        X = as_array(X, name)
        X = as_real(X, name) if numeric or X.dtype.kind in "fc" else X
    if X.ndim != 2:
        raise ValueError(
            f"{name} must be 2-D with one point per row, got shape {X.shape}. Use "
            f"{name}.reshape(-1, 1) for a single feature or {name}.reshape(1, -1) for one point."
        )
    if X.shape[1] == 0:
        raise ValueError(f"{name} has no features: its shape is {X.shape}")
    return X


def as_columns(value: Any, name: str, rows: int, of: str) -> Array:
    """A vector or matrix with one row for each of the `rows` rows of the argument `of`."""
    array = as_real(value, name)
    check_columns(array.shape, name, rows, of)
    return array


def check_columns(shape: tuple[int, ...], name: str, rows: int, of: str) -> None:
    if len(shape) not in (1, 2) or shape[1:] == (0,):
        raise ValueError(f"{name} must have shape ({rows},) or ({rows}, k), got {shape}")
    if shape[0] != rows:
        raise ValueError(f"{name} has {shape[0]} rows, but {of} has {rows}")


def as_matrix(array: Array) -> Array:
    """A view in which a vector is one column."""
    return array if array.ndim == 2 else array[:, None]


def check_features(X: Points, name: str, d: int, of: str) -> None:
    if X.shape[1] != d:
        raise ValueError(f"{name} has {X.shape[1]} features, but {of} has {d}")


def precision(*arrays: Any) -> np.dtype[Any]:
    """The dtype to compute in: float32 if all the arrays are float32, and otherwise float64."""
    for array in arrays:
        if array.dtype.char != "f":
            return FLOAT64
    return FLOAT32


def clean(array: Array, dtype: DTypeLike = FLOAT64) -> Array:
    """The array in a form that native code can read: contiguous, aligned and of this dtype.

    It is copied only if necessary.
    """
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def frozen(array: Array, dtype: DTypeLike | None = None) -> Array:
    """A read-only copy."""
    array = np.array(array, dtype=dtype, order="C")
    array.flags.writeable = False
    return array


def stack(first: Points, second: Points) -> Points:
    if is_dense(first) and is_dense(second):
        return np.concatenate([first, second])
    return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)], format="csr")


def narrowed(X: Points) -> tuple[Array, Points]:
    """Drop the empty columns of a very wide CSR matrix.

    The result is the ascending indices of the features that are kept, and the matrix of those
    columns. Their number is at most a small multiple of the stored entries, however wide X is.
    """
    if X.shape[1] <= _MAX_FEATURES_PER_ENTRY * X.nnz:
        return np.arange(X.shape[1]), X
    features, places = np.unique(X.indices, return_inverse=True)
    features = features.astype(np.int64) if X.nnz else np.zeros(1, np.int64)
    return features, sparse.csr_array((X.data, places, X.indptr), (X.shape[0], len(features)))


def widened(A: Array, used: Array, d: int) -> Points:
    """The inverse of `narrowed`: a CSR matrix of d features, with A's columns at those `used`."""
    packed = sparse.csr_array(A)
    return sparse.csr_array((packed.data, used[packed.indices], packed.indptr), (len(A), d))


def taken(X: Points, features: Any) -> Points:
    """X[:, features]. SciPy's indexing would take memory for every feature of a wide sparse X."""
    if is_dense(X):
        return X.take(features, axis=1)
    used, X = narrowed(X)
    places = np.searchsorted(used, features).clip(max=len(used) - 1)
    X = X[:, places]
    X.data[(used[places] != features)[X.indices]] = 0
    X.eliminate_zeros()
    return X.sorted_indices()


def distinct_rows(X: Points) -> tuple[Array, Array]:
    """The first index of each distinct row, ascending, and each row's place in that list."""
    if is_dense(X) and not X.dtype.hasobject:
        rows = np.ascontiguousarray(X + 0 if X.dtype.kind == "f" else X)  # -0.0 + 0 is 0.0
        keys = rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()
        if len(rows) > _MIN_HASHED_ROWS and rows.itemsize == 8:
            first, group = _distinct_hashes(rows.view(np.uint64))
            if len(first) == len(rows) or np.array_equal(rows, rows[first[group]]):
                return first, group
    else:
        seen: dict[Any, int] = {}
        keys = np.array([seen.setdefault(key, len(seen)) for key in _row_keys(X)], dtype=np.intp)

    def sort() -> tuple[Array, Array]:
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return np.sort(first), np.argsort(np.argsort(first))[group]

    return threads.interruptibly(sort) if len(keys) > _MAX_UNINTERRUPTED_SORT else sort()


def _distinct_hashes(words: Array) -> tuple[Array, Array]:
    """`distinct_rows` by a hash of each row, which sorts much faster than the row itself."""
    hashes = np.zeros(len(words), np.uint64)
    for column in words.T:
        hashes ^= column
        hashes ^= hashes >> np.uint64(32)
        hashes *= _HASH_FACTOR
    order = np.argsort(hashes)
    is_new = np.append(True, np.diff(hashes[order]) != 0)
    firsts = np.empty(len(words), np.intp)
    firsts[order] = np.minimum.reduceat(order, np.flatnonzero(is_new))[is_new.cumsum() - 1]
    is_first = firsts == np.arange(len(words))
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[firsts]


def blocks(array: Array) -> Iterator[tuple[int, Array]]:
    """Consecutive blocks of rows of bounded size, each after the index of its first row."""
    step = max(1, _BLOCK_ENTRIES * len(array) // max(array.size, 1))
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def _row_keys(X: Points) -> Iterator[Any]:
    if is_dense(X):
        # The list keeps every entry alive, so that no two share an id by accident.
        rows = X.tolist()
        return (tuple(v if isinstance(v, str | bytes) else id(v) for v in row) for row in rows)
    spans = map(slice, X.indptr[:-1], X.indptr[1:])
    return ((X.indices[span].tobytes(), X.data[span].tobytes()) for span in spans)


def _subscript(index: Any) -> str:
    return str([int(i) for i in index]) if len(index) else ""


def _check_finite(array: Array, name: str) -> None:
    if array.size <= _BLOCK_ENTRIES and np.isfinite(array).all():
        return
    for start, block in blocks(np.atleast_1d(array)):
        if not (finite := np.isfinite(block)).all():
            index = np.argwhere(~finite)[0]
            place = _subscript([index[0] + start, *index[1:]][: array.ndim])
            raise _not_finite(name, place, block[tuple(index)])


def _not_finite(name: str, place: str, value: float) -> ValueError:
    shown = "NaN" if np.isnan(value) else f"{'-' * bool(value < 0)}infinity"
    return ValueError(f"{name} must be finite, but {name}{place} is {shown}")


def _from_objects(array: Array, name: str) -> Array:
    if array.dtype.kind == "c":
        place = _subscript(np.argwhere(array.imag)[0]) if array.imag.any() else ""
        raise ValueError(f"{name} must be real, but {name}{place} is complex")
    if array.dtype.kind != "O":
        raise TypeError(f"{name} must hold numbers, got dtype {array.dtype}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        for index, entry in np.ndenumerate(array):
            if not hasattr(entry, "__float__") or np.ndim(entry):
                message = (
                    f"{name} must hold real numbers, but {name}{_subscript(index)} is {entry!r}"
                )
                raise type(error)(message) from error
        raise


def _as_csr(X: Any, name: str) -> Points:
    if X.dtype.kind == "c":
        raise ValueError(f"{name} must be real, but it is complex")
    X = sparse.csr_array(X, dtype=precision(X), copy=True)
    X.sum_duplicates()
    X.eliminate_zeros()
    if not (finite := np.isfinite(X.data)).all():
        at = np.argmin(finite)
        row = np.searchsorted(X.indptr, at, side="right") - 1
        raise _not_finite(name, _subscript([row, X.indices[at]]), X.data[at])
    return X
