from .tiles import Formula
from .types import Array

GROUP: int
BLENDED: int

class AnchorIndex:
    def __init__(self, points: Array, low: Array, high: Array, count: int) -> None: ...
    def blend(self, X: Array, nearest: Array, squares: Array, shares: Array) -> None: ...

def solve_gram(
    K: Array,
    noise: Array,
    y: Array,
    kept: int,
    weights: Array,
    predictions: Array,
    variances: Array,
) -> None: ...

class CellKernel:
    def __init__(
        self,
        formula: Formula,
        points: list[Array],
        scales: list[Array],
        starts: Array,
        members: Array,
    ) -> None: ...
    def solve(
        self,
        first: int,
        last: int,
        noise: Array,
        y: Array | None,
        held_starts: Array,
        weights: Array,
        predictions: Array,
        variances: Array,
    ) -> None: ...
    def product(
        self,
        queries: list[Array],
        cells: Array,
        order: Array,
        weights: Array,
        out: Array,
        keep: bool,
    ) -> None: ...
