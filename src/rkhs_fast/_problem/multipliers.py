"""Multipliers as a rule, so that nothing need be stored for each row."""

from typing import NamedTuple

import numpy as np

from .._model import KernelModel
from .._native.types import Array
from ..losses import Loss
from .rows import Rows


class Multipliers(NamedTuple):
    """A rule that gives any row's multipliers: -dV/df at `function`, plus `step` to first order."""

    loss: Loss
    function: KernelModel
    step: KernelModel | None = None

    def __call__(self, rows: Rows, f: Array | None = None) -> Array:
        f = self.function.predict(rows.X) if f is None else f
        _, slopes, curvatures = self.loss._pointwise().evaluate(f, rows.y)
        if self.step is None:
            return np.asarray(-slopes)
        return self.loss._feasible(-slopes - curvatures * self.step.predict(rows.X), rows.y)
