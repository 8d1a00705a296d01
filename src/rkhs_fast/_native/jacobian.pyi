from typing import Any

from .types import Array, Profile

def fill(
    J: Array,
    profile: Profile,
    U: Array,
    Z: Array,
    W: Array,
    roots: Array,
    inputs: Array | None,
    extra: int,
) -> None: ...
def add_penalty(H: Array, profile: Profile, Z: Array, W: Array, reg: float, extra: int) -> None: ...

class Damped:
    def __init__(
        self, H: Array, n: int, scales: Array, extra: int, size: float, light: float, weights: float
    ) -> None: ...
    def write(self, damping: float, out: Array) -> None: ...
    def solve(self, factor: Any, gradient: Array) -> Array: ...
