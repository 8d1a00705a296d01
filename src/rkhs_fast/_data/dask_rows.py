"""Training rows that are held in the chunks of Dask arrays.

Each chunk is turned into `Rows` on the worker that computes it.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, chain
from typing import Any, Concatenate, NamedTuple

import numpy as np
from scipy import sparse

from .._dask import inputs
from .._dask.order import check_paired
from .._dask.passes import Chunks
from .._dask.worker import places_counted_from
from .._native.types import Array
from .._runtime import arrays, memory, threads
from .._runtime.sampling import Ranked, highest, priority_sample
from ..kernels import Kernel
from .rows import (
    Arguments,
    Rows,
    RowSample,
    Scatter,
    Sum,
    as_sample_weight,
    not_in_memory,
    owned,
    weight_divisor,
)


def as_dask_rows(
    X: Any, y: Any, kernel: Kernel, sample_weight: Any, *, keep: bool
) -> tuple["DaskRows", tuple[int, ...]]:
    """The rows, validated in one pass, and y's shape beyond its first axis."""
    columns = aligned(X, y, kernel, sample_weight, keep)
    chunks = Chunks(columns, thread_safe=kernel._thread_safe)
    spans = zip(accumulate(chunks.heights, initial=0), chunks.heights, strict=False)
    places = tuple(_Place(i, first, height) for i, (first, height) in enumerate(spans) if height)
    reader = _ChunkReader(kernel, tuple(a.shape[1:] for a in columns))
    found = DaskRows(chunks, reader, places).reduce(_survey, _joined)
    largest = max(chunk.largest for chunk in found)
    divisor = weight_divisor(largest)
    if min(chunk.least for chunk in found) == largest:
        reader = replace(reader, divisor=None, unit=1 / columns[0].shape[0])
    else:
        total = math.fsum(chunk.largest / divisor * chunk.scatter.mass for chunk in found)
        reader = replace(reader, divisor=divisor, unit=1 / total)
    return DaskRows(chunks, replace(reader, validated=True), places, tuple(found)), reader.widths[1]


def aligned(X: Any, y: Any, kernel: Kernel, sample_weight: Any, keep: bool) -> list[Any]:
    """X, y and any sample_weight, as Dask arrays with matching rows and chunks."""
    weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
    columns = inputs.as_arrays({"X": X, "y": y} | weighted)
    kernel._points(np.empty((0, columns["X"].shape[1]), columns["X"].dtype), "X")
    check_paired(columns)
    X, y, *weight = inputs.with_known_heights(columns).values()
    if (m := X.shape[0]) == 0:
        raise ValueError("X has no rows")
    arrays.check_columns(y.shape, "y", m, "X")
    if weight and weight[0].shape != (m,):
        raise ValueError(f"sample_weight must have shape ({m},), got {weight[0].shape}")
    others = [owned(a) if keep and isinstance(a, np.ndarray) else a for a in (y, *weight)]
    return [X, *(inputs.cut_like(a, X) for a in others)]


class _Place(NamedTuple):
    """A chunk's index, the index of its first row, and its number of rows."""

    number: int
    first: int
    height: int


class _Survey(NamedTuple):
    """A summary of one chunk's weights and targets."""

    least: float  # the smallest weight
    largest: float  # the largest weight
    positive: int  # the number of rows of positive weight
    scatter: Scatter  # with the weights divided by `largest`, so that no sum can overflow


@dataclass(frozen=True)
class _ChunkReader:
    """Makes `Rows` of a chunk of X, y and perhaps sample_weight."""

    kernel: Kernel
    widths: tuple[tuple[int, ...], ...]  # each array's shape beyond its first axis
    validated: bool = False
    #: The weights are divided by this. It is None if they are all equal.
    divisor: float | None = 1.0
    unit: float = 1.0
    #: The columns of y that are kept, if not all.
    outputs: Array | None = None
    #: The lower and upper bounds to which y is clipped, if it is.
    ends: tuple[Array, Array] | None = None
    #: Functions of X that are subtracted from y.
    less: tuple[Callable[[Array], Array], ...] = ()

    def __call__(self, chunk: tuple[Array, ...], place: _Place) -> Rows:
        for name, part, width in zip(("X", "y", "sample_weight"), chunk, self.widths, strict=False):
            _check_chunk(part, name, place.number, (place.height, *width))
        X, y = chunk[0], chunk[1]
        weight = chunk[2] if len(chunk) > 2 else None
        if not (self.validated and all(map(_is_plain, chunk))):
            with places_counted_from(place.first, place.number):
                X, y = self.kernel._points(X, "X"), arrays.as_real(y, "y")
                weight = None if weight is None else as_sample_weight(weight, place.height)
        if weight is not None and self.divisor != 1:
            weight = None if self.divisor is None else weight / self.divisor
        rows = Rows(X, arrays.as_matrix(y), weight, self.unit, place.first)
        rows = rows if self.outputs is None else rows.picked(self.outputs)
        rows = reduce(Rows.less, self.less, rows)
        return rows if self.ends is None else rows.clipped(*self.ends)


@dataclass(frozen=True)
class DaskRows:
    """The `Source` for Dask data. Only the rows of a sample ever reach the calling process."""

    chunks: Chunks
    reader: _ChunkReader
    places: tuple[_Place, ...]  # of the chunks that have rows
    #: The validating pass leaves a summary of each of those chunks here.
    surveys: tuple[_Survey, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.places[-1].first + self.places[-1].height, self.reader.widths[0][0]

    def sum(
        self,
        function: Callable[Concatenate[Rows, Arguments], Sum],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Sum:
        return self.reduce(partial(function, **kwargs), _add, *args)

    def reduce(
        self,
        function: Callable[..., Sum],
        merge: Callable[[Sequence[Sum]], Sum],
        /,
        *args: Any,
        each: dict[_Place, Any] | None = None,
    ) -> Sum:
        """Call `function(rows, *args)` on every chunk in one pass, and merge the results.

        If `each` is given, only its chunks are visited, and each gets its value as a last argument.
        """
        own = {place: (value,) for place, value in (each or {}).items()}
        details = {place.number: (place, own.get(place, ())) for place in own or self.places}
        work = partial(_on_chunk, self.reader, function, args)
        return self.chunks.reduce(work, merge, details)

    def sample(self, count: int, rng: np.random.Generator) -> RowSample:
        priorities = None if self.reader.divisor is None else self.priorities
        indices, floor = priority_sample(self.shape[0], priorities, count, rng)
        return RowSample(self.take(indices).standing_for_all(floor), indices)

    def priorities(self, count: int, seed: int) -> Ranked:
        before = accumulate((survey.positive for survey in self.surveys), initial=0)
        each = dict(zip(self.places, before, strict=False))
        merge = partial(highest, count)
        indices, drawn = self.reduce(Rows.priorities, merge, count, seed, each=each)
        return indices, drawn

    def take(self, indices: Array) -> Rows:
        """The rows at ascending indices. Chunks that hold none of them are not computed."""
        size = 16 * len(indices) * (self.shape[1] + math.prod(self.reader.widths[1]) + 1)
        memory.require(size, f"a sample of {len(indices)} rows", "Use fewer units or features.")
        parts = np.split(indices, np.searchsorted(indices, [p.first for p in self.places[1:]]))
        each = {p: part - p.first for p, part in zip(self.places, parts, strict=True) if len(part)}
        found = self.reduce(_rows_at, _joined, each=each)
        X, y = np.concatenate([r.X for r in found]), np.concatenate([r.y for r in found])
        weights = [r.weight for r in found if r.weight is not None]
        return Rows(X, y, np.concatenate(weights) if weights else None, self.reader.unit)

    def clipped(self, low: Array, high: Array) -> "DaskRows":
        return replace(self, reader=replace(self.reader, ends=(low, high)))

    def picked(self, outputs: Array) -> "DaskRows":
        return replace(self, reader=replace(self.reader, outputs=outputs))

    def less(self, function: Callable[[Array], Array]) -> "DaskRows":
        return replace(self, reader=replace(self.reader, less=(*self.reader.less, function)))

    def scatter(self) -> Scatter:
        if self.reader.ends is not None or self.reader.outputs is not None or self.reader.less:
            return self.sum(Rows.scatter)
        largest = max(survey.largest for survey in self.surveys)
        total = _add([s.scatter.reweighted(s.largest / largest) for s in self.surveys])
        return total.reweighted(1 / total.mass)

    def in_memory(self, purpose: str) -> Rows:
        raise not_in_memory(purpose)


def _is_plain(part: Any) -> bool:
    return type(part) is np.ndarray and part.dtype.kind in "fiub"


def _check_chunk(part: Any, name: str, index: int, shape: tuple[int, ...]) -> None:
    if sparse.issparse(part):
        raise TypeError(
            f"the chunks of {name} must be dense, but chunk {index} is sparse; pass "
            f"{name}.map_blocks(lambda chunk: chunk.toarray(), dtype={name}.dtype)"
        )
    if np.shape(part) != shape:
        raise ValueError(
            f"chunk {index} of {name} has shape {np.shape(part)}, but should have {shape}. The "
            f"chunks of {name} must be declared rightly, and be the same each time they are made."
        )


def _on_chunk(
    reader: _ChunkReader,
    function: Callable[..., Sum],
    args: tuple[Any, ...],
    chunk: tuple[Array, ...],
    detail: tuple[_Place, tuple[Any, ...]],
) -> Sum:
    place, own = detail
    return function(reader(chunk, place), *args, *own)


def _add(terms: Sequence[Sum]) -> Sum:
    total: Sum = reduce(threads.add, terms[1:], copy.deepcopy(terms[0]))
    return total


def _joined(lists: Sequence[list[Sum]]) -> list[Sum]:
    return list(chain.from_iterable(lists))


def _rows_at(rows: Rows, indices: Array) -> list[Rows]:
    return [rows[indices]]


def _survey(rows: Rows) -> list[_Survey]:
    if (weight := rows.weight) is None:
        return [_Survey(1.0, 1.0, len(rows.y), rows.scatter())]
    largest = float(weight.max())
    relative = replace(rows, weight=np.divide(weight, largest or 1.0, dtype=np.float64))
    return [
        _Survey(float(weight.min()), largest, int(np.count_nonzero(weight)), relative.scatter())
    ]
