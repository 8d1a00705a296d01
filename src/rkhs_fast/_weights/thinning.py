"""A Hessian from fewer rows, for use as a preconditioner."""

from typing import NamedTuple

import numpy as np

from .._native.types import Array, Points
from .._problem import Problem
from .._problem.sums import diagonal_mean


class Thinning(NamedTuple):
    """Rows that weigh little in a Hessian are sampled, and each one drawn stands for several.

    A row that weighs no more than the penalty cannot be much of the Hessian in any direction.
    """

    #: The most that a drawn row may weigh.
    heaviest: float
    #: And the most as a share of all the rows' weight.
    share: float

    @classmethod
    def of(cls, problem: Problem, centers: Points) -> "Thinning":
        return cls(2 * problem.reg / diagonal_mean(problem.kernel, centers), 1 / centers.shape[0])

    def __call__(self, h: Array, p: Array) -> Array:
        """New weights for a block of rows, given h, a column for each Hessian, and their p."""
        total = h.sum(axis=0) / (p.sum() or 1.0)
        quantum = np.maximum(np.minimum(self.heaviest, self.share * total), 1e-300)
        light = h < quantum
        drawn = np.diff(np.floor(np.cumsum(h * light / quantum, axis=0) + 0.5), axis=0, prepend=0)
        return np.where(light, quantum * drawn, h)
