"""Built-in kernels on sparse centres."""

from typing import Any

import numpy as np

from ..._native import sparse as native
from ..._native import tiles
from ..._native.types import Array, Points, Profile
from ..._runtime import threads
from ..._runtime.arrays import clean, is_dense, narrowed
from ..._runtime.deferred import sparse
from .base import Columns, stored_rows

#: In multiply-adds, an entry's cost, and that of the scalar update for each shared feature.
_ENTRY_COST, _SHARED_COST = 80, 30


class SparseColumns(Columns):
    """`scale` is one number or one per feature."""

    def __init__(self, profile: Profile, scale: Array, Z: Points, dtype: np.dtype[Any]) -> None:
        # Two rows share about density^2 d features.
        shared = (Z.nnz / max(Z.shape[0], 1)) ** 2 / Z.shape[1]
        super().__init__(Z, dtype, _ENTRY_COST + _SHARED_COST * shared)
        self._profile = profile
        self._indexed = native.Centers(profile[0], scale, Z, *narrowed(Z))

    def block(self, X: Points, span: slice, out: Array) -> None:
        for rows in threads.slices(X.shape[0], stored_rows(out.shape[1])):
            part = sparse.csr_array(clean(X[rows])) if is_dense(X) else X[rows]
            t = self._indexed.arguments(part, span.start, span.stop)
            tiles.apply_profile(self._profile, t)
            out[rows] = t
