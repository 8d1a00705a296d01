"""The dual of one output, improved a working set at a time."""

import math

import numpy as np

from .._linalg.dense import dot
from .._runtime import memory
from .._types import Array
from .kernel_rows import KernelRows
from .working_set import Dual, by_interior_point, by_pairs, padded

#: The rows in a working set, and the working sets between two looks at all the rows.
SIZE, _ROUNDS = 504, 10
#: A working set is left once its violation has fallen to this share, or after this many steps a row.
REDUCTION, STEPS = 0.1, 4
#: The most rows for the interior-point method.
_LARGEST = 6000


class Decomposition:
    """Steps on pairs are cheap, but crawl where K is ill-conditioned among the free weights.

    So whenever they have cost as much as an interior-point solve on all those would, one is made.
    Costs count multiply-adds, not seconds, to keep the result reproducible.
    """

    def __init__(self, K: KernelRows, dual: Dual, roots: Array) -> None:
        self._K, self.dual, self._roots = K, dual, roots
        self._spent, self._patience = 0.0, 1.0
        self._recent = np.empty(0, np.intp)

    @property
    def rounding(self) -> float:
        """The likely error in a residual."""
        terms = self.dual.weights * self._roots
        size = math.sqrt(dot(terms, terms)) * self._roots.max()
        return float(4e-15 * size + 1e-15 * np.median(abs(self.dual.residuals)))

    def advance(self, goal: float) -> bool:
        """Some rounds of work, but no more once the violation is `goal`.

        False means that only rounding is left.
        """
        up, down = self.dual.slopes()
        violation, floor = self.dual.violation(up, down), self.rounding
        if not violation > floor:
            return False
        free = self.dual.is_free()
        size = min(len(free), max(1000, 2 * int(free.sum())))
        affordable = size <= _LARGEST and self._spent > self._patience * (2 * size**3 + 2e8)
        if affordable and memory.fits(17 * size**2):
            self._solve_hard(np.sort(np.argsort(-self._urgency(up, down, free))[:size]))
            return True
        active = np.arange(len(free))
        if len(active) > 2 * SIZE and not self._K.cached:  # shrink: the rest are far from moving
            active = np.flatnonzero(self._urgency(up, down, free) > -violation / 2)
        part = self.dual.take(active)
        self._rounds(part, active, max(min(goal, violation / 2), floor))
        self._accept(part, active)
        return True

    def _urgency(self, up: Array, down: Array, free: Array) -> Array:
        """The gain of moving each weight, at the intercept that suits the free ones."""
        b = 0.0
        if self.dual.balanced:
            b = float(np.median(up[free]) if free.any() else (up.max() - down.max()) / 2)
        return np.where(free, np.inf, np.maximum(up - b, down + b))

    def _rounds(self, part: Dual, active: Array, goal: float) -> None:
        recent = np.flatnonzero(np.isin(active, self._recent))
        for _ in range(_ROUNDS):
            up, down = part.slopes()
            if not (violation := part.violation(up, down)) > goal:
                break
            chosen, fresh = _working_set(up, down, recent)
            K, local = self._block(active[chosen]), part.take(chosen)
            whole = len(chosen) == len(active)
            tolerance = max(goal / 2, REDUCTION * violation * (not whole))
            weights, steps = by_pairs(K, local, tolerance, STEPS * SIZE)
            change = weights - local.weights
            part.residuals[:] -= self._K.product(active, active[chosen], change)
            part.weights[chosen] = weights
            recent = fresh
            entries = len(K) ** 2 + len(active) * np.count_nonzero(change)
            self._spent += min(self._K.cost, 100) * entries + 30 * steps * (len(K) + 100) + 5e6
        self._recent = active[recent]

    def _solve_hard(self, chosen: Array) -> None:
        local = self.dual.take(chosen)
        solved = by_interior_point(self._block(chosen), local)
        self._spent = 0.0
        if local.gain(solved) > 0:
            self._accept(solved, chosen)
            self._patience = 0.1  # the next such solve is likely to be needed too
        else:
            self._patience = max(1.0, 4 * self._patience)

    def _block(self, units: Array) -> Array:
        K = padded(len(units))
        self._K.block(units, K[: len(units), : len(units)])
        return K

    def _accept(self, part: Dual, rows: Array) -> None:
        dual, rest = self.dual, np.delete(np.arange(len(self._roots)), rows)
        dual.residuals[rest] -= self._K.product(rest, rows, part.weights - dual.weights[rows])
        dual.weights[rows], dual.residuals[rows] = part.weights, part.residuals


def _working_set(up: Array, down: Array, recent: Array) -> tuple[Array, Array]:
    """The rows most eager to move each way, with the `recent` ones; and those that are new.

    Without the overlap, successive sets undo each other's work.
    """
    if len(up) <= SIZE:
        return np.arange(len(up)), recent
    up[recent] = down[recent] = -np.inf
    count = (SIZE - len(recent)) // 2
    fresh = np.union1d(np.argpartition(up, -count)[-count:], np.argpartition(down, -count)[-count:])
    return np.union1d(fresh, recent), fresh[:: 1 if len(recent) else 2]
