from collections.abc import Container

from .pointwise import Pointwise
from .types import Array, Profile

ALIGN: int
KINDS: dict[str, int]

def available() -> list[str]: ...
def selected() -> str: ...
def select(name: str) -> None: ...
def apply_profile(profile: Profile, t: Array) -> None: ...
def pair_steps(K: Array, state: Array, tolerance: float, most: int) -> int: ...

class Centers:
    def __init__(self, profile: Profile, scale: Array, Z: Array, anchors: Array) -> None: ...
    def gram(self, X: Array, out: Array, start: int, stop: int) -> None: ...
    def product(self, X: Array, W: Array, out: Array, start: int, stop: int) -> None: ...
    def both_ways(
        self, X: Array, W: Array, T: Array, start: int, stop: int
    ) -> tuple[Array, Array]: ...
    def fused(
        self,
        X: Array,
        y: Array | None,
        p: Array | None,
        unit: float,
        W: Array,
        intercept: Array,
        loss: Pointwise,
        wrt: Container[str],
        start: int,
        stop: int,
    ) -> tuple[float, Array, Array | None, Array | None, Array | None]: ...
