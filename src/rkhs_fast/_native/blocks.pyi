from .tiles import Formula
from .types import Array

def invert_gram(
    K: Array,
    noise: Array,
    y: Array,
    weights: Array,
    whitened: Array,
    pivots: Array,
    diagonal: Array | None,
    inverse: Array | None,
) -> None: ...

class DiagonalBlocks:
    def __init__(self, formula: Formula, inputs: list[Array], places: Array) -> None: ...
    def invert(
        self,
        first: int,
        last: int,
        noise: Array,
        y: Array,
        weights: Array,
        whitened: Array,
        pivots: Array,
        diagonal: Array | None,
        inverses: Array | None,
    ) -> None: ...
    def contract(
        self,
        first: int,
        last: int,
        inverses: Array,
        a: Array,
        found: list[tuple[Array | None, ...]],
    ) -> None: ...
