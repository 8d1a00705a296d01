"""Rows of K for the dual solver: computed as they are needed, or kept if they are dear."""

import math

import numpy as np
from scipy import sparse

from .._linalg.dense import magnitudes
from .._native.types import Array, Points
from .._runtime import config, memory
from .._runtime.arrays import FLOAT32
from .._runtime.caching import cached_property
from ..kernels import Kernel
from ..kernels._columns import WORTH_KEEPING

#: Unless `max_memory` offers more, the cache takes at most this many bytes.
_CACHE_BYTES = 2e9
#: Rows fetched at a time. A cache that holds fewer batches than the second number is not made.
_BATCH, _FEWEST_BATCHES = 256, 4
#: With fewer rows, products are too small a part of the work for float32 to pay.
_ROUGH_ROWS = 3000


class KernelRows:
    def __init__(self, kernel: Kernel, X: Points) -> None:
        self.kernel, self.X = kernel, X
        self.cost = kernel._columns(X[:1]).cost
        self._cache: _Cache | None = None
        if self.cost > WORTH_KEEPING:
            budget = min(memory.available() / 2, config.max_memory() or _CACHE_BYTES)
            slots = int(min(budget / (8 * X.shape[0]) - _BATCH, X.shape[0]))
            if slots >= min(_FEWEST_BATCHES * _BATCH, X.shape[0]):
                self._cache = _Cache(kernel, X, slots)

    @property
    def cached(self) -> bool:
        """If so, a product costs no less for fewer rows."""
        return self._cache is not None

    def block(self, units: Array, out: Array) -> None:
        """out = K[units, units]"""
        if self._cache is not None and (slots := self._cache.slot[units]).min() >= 0:
            out[:] = self._cache.store[np.ix_(slots, units)]
        else:
            Z = self.X[units]
            self.kernel._columns(Z).gram(Z, out)

    @cached_property
    def rough_error(self) -> float:
        """That of an entry in a `rough` product; infinite if there is no use in those."""
        slow = self.cached or self.X.shape[0] < _ROUGH_ROWS
        return math.inf if slow else self.kernel._float32_error(self.X)

    def product(self, rows: Array, units: Array, weights: Array, rough: bool = False) -> Array:
        """K[rows, units] weights, in float32 if `rough`."""
        units, weights = units[weights != 0], weights[weights != 0]
        if not (len(units) and len(rows)):
            return np.zeros(len(rows))
        if self._cache is not None:
            return np.asarray(self._cache.product(units, weights)[rows])
        X = self.X if len(rows) == self.X.shape[0] else self.X[rows]
        if rough:
            W, columns = weights[:, None], self.kernel._columns(self.X[units], FLOAT32)
            unit = magnitudes(W)
            return np.asarray(unit * columns.product(X, (W / unit).astype(FLOAT32))[:, 0])
        return self.kernel._columns(self.X[units]).product(X, weights[:, None])[:, 0]


class _Cache:
    """Whole rows of K. The least recently used makes way."""

    def __init__(self, kernel: Kernel, X: Points, slots: int) -> None:
        self._X, self._columns = X, kernel._columns(X)
        self.store = np.empty((slots, X.shape[0]))
        self.slot = np.full(X.shape[0], -1)
        self._used, self._clock = np.zeros(slots, np.int64), 0

    def product(self, units: Array, weights: Array) -> Array:
        total = np.zeros(self.store.shape[1])
        order = np.argsort(self.slot[units] < 0, kind="stable")  # those held, before they can go
        for batch in np.split(order, range(_BATCH, len(order), _BATCH)):
            slots = self._fetch(units[batch])
            picker = sparse.csr_array(
                (weights[batch], slots, [0, len(slots)]), (1, len(self.store))
            )
            total += (picker @ self.store)[0]
        return total

    def _fetch(self, units: Array) -> Array:
        self._clock += 1
        held = self.slot[units] >= 0
        self._used[self.slot[units[held]]] = self._clock
        if len(new := units[~held]):
            freed = np.argsort(self._used, kind="stable")[: len(new)]
            self.slot[np.isin(self.slot, freed)] = -1
            self.store[freed] = self._columns.gram(self._X[new])
            self.slot[new], self._used[freed] = freed, self._clock
        return np.asarray(self.slot[units])
