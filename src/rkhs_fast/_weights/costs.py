"""Predicted times of the ways to solve for the weights under the square loss.

They count float64 multiply-adds at the speed of BLAS, not seconds, so that a fit is reproducible.
"""

import math
from enum import Enum
from typing import NamedTuple

from .._native.tiles import PERIOD
from .._native.types import Points
from .._problem import Problem
from .._runtime import memory
from .._runtime.arrays import FLOAT32
from ..kernels._columns import FETCHING
from .basis import Basis
from .passes import Passes
from .sketch import Sketcher

#: float32 resolves the Hessian if the centres' Gram matrix has eigenvalues above this, since the
#: Hessian's condition is about the square of that matrix's.
_WELL_APART = 1e-3
#: The heights to choose from for a sketch, over the centres; and its bytes for each entry.
_HEIGHTS, _SKETCH_BYTES = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8), 12
#: A pass takes this many times its count of multiply-adds. Steps in float32 take the second share
#: of that, with the passes that correct them.
_PASS, _ROUGH = 1.4, 0.55
#: Storing an entry and reading it, a step's solves over n^2, and its Python.
_STORING, _SOLVING, _STEP_OVERHEAD = 60, 30, 2e7
#: About the logarithm of the factor between a constant's E and a fit's.
_FIRST_FALL = 2.5
#: No step with a sketch is counted on to leave less of the error than this.
_LEAST_LEFT = 1e-3
#: Steps that an estimate is allowed beyond the time of twice the true Hessian.
_GRACE = 5


class Pass(Enum):
    """How a step gets K."""

    COMPUTED, ROUGH, KEPT = range(3)


class SketchChoice(NamedTuple):
    time: float
    height: int  # of the sketch
    passes: Pass


class Costs(NamedTuple):
    problem: Problem
    centers: Points
    basis: Basis
    entry: float  # of K
    fall: float  # the logarithm of the factor by which the error in E must fall

    @classmethod
    def of(cls, problem: Problem, centers: Points, basis: Basis, tol: float) -> "Costs":
        entry = problem.kernel._columns(centers[:1]).cost
        return cls(
            problem, centers, basis, entry, _FIRST_FALL - math.log(min(max(tol, 1e-16), 0.1))
        )

    def _step(self, passes: Pass = Pass.COMPUTED) -> float:
        m, n, k = self.problem.rows.shape[0], self.basis.n, self.problem.k
        entry = _PASS * ((FETCHING if passes is Pass.KEPT else self.entry) + 2 * k)
        entry *= _ROUGH if passes is Pass.ROUGH else 1
        return (m + n) * n * entry + _SOLVING * n * n * (1 + k / 8) + _STEP_OVERHEAD

    def _of_all_rows(self, per_center: float) -> float:
        r = len(self.basis.kept)
        return self.problem.rows.shape[0] * r * (per_center * r + _STORING + self.entry)

    def patience(self, passes: Pass) -> int:
        """The steps after which an estimate gives way to the true Hessian."""
        return int(2 * self.exact / self._step(passes)) + _GRACE

    @property
    def exact(self) -> float:
        return self._of_all_rows(1 if self.basis.delicate else 0.5) + self._step()

    @property
    def single(self) -> float:
        """With a Hessian in float32, a step divides the error by 100 or more."""
        if self.basis.delicate or not self.basis.least > _WELL_APART:
            return math.inf
        steps = max(self.fall - 2 * _FIRST_FALL, 0) / math.log(100) + 2
        return self._of_all_rows(0.3) + steps * self._step()

    def sketched(self, sketcher: Sketcher, most_steps: float) -> SketchChoice:
        """The quickest with a sketch, among those that are sure to need fewer steps than this."""
        m, n, r = self.problem.rows.shape[0], self.basis.n, len(self.basis.kept)
        row = r * r * (0.65 if sketcher.forming == FLOAT32 else 0.95) + _STORING * r
        plans, first = [], {Pass.COMPUTED: self._step()}
        if Passes.can_keep(self.problem, n):
            first[Pass.KEPT] = self._step() + _STORING * (m + n) * n
        if Passes.suit_float32(self.problem, self.centers, self.basis.least):
            first[Pass.ROUGH] = (2 - _ROUGH) * self._step()
        for share in _HEIGHTS:
            height = PERIOD * math.ceil(share * r / PERIOD)
            if not (0 < 2 * height <= m and memory.spare(_SKETCH_BYTES * height * n)):
                continue
            left = max(sketcher.crowding(height), _LEAST_LEFT)
            if left < 1 and 2 * (steps := self.fall / -math.log(left) + 1) < most_steps:
                for kind, time in first.items():
                    plans.append(
                        SketchChoice(time + height * row + steps * self._step(kind), height, kind)
                    )
        return min(
            plans, key=lambda plan: plan.time, default=SketchChoice(math.inf, 0, Pass.COMPUTED)
        )
