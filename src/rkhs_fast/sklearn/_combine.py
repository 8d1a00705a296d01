"""Several exact models of the same rows, as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._model import KernelModel
from .._native.types import Array, Points
from .._runtime import memory
from ..kernels import Kernel


class Part(NamedTuple):
    """Some outputs of a model, whose centres are the given rows of X."""

    outputs: Any
    rows: Array
    weights: Array
    intercept: Any

    @classmethod
    def of(cls, model: KernelModel, outputs: Any, fitted_rows: Array | None = None) -> "Part":
        assert model.info is not None and model.info.center_indices is not None
        rows = model.info.center_indices
        rows = rows if fitted_rows is None else fitted_rows[rows]
        return cls(outputs, rows, model.weights, model.intercept)


def combine(kernel: Kernel, X: Points, parts: Sequence[Part], k: int) -> KernelModel:
    """One model with k outputs, so that a centre that parts share is evaluated once."""
    used = np.unique(np.concatenate([part.rows for part in parts]))
    memory.require(
        16 * len(used) * k, f"a model of {len(used)} units and {k} outputs", "Fit fewer outputs."
    )
    weights, intercept = np.zeros((len(used), k)), np.zeros(k)
    for part in parts:
        weights[np.ix_(np.searchsorted(used, part.rows), part.outputs)] = part.weights
        intercept[part.outputs] = part.intercept
    return KernelModel(kernel, X[used], weights, intercept)
