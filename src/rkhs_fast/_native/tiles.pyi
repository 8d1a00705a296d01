from typing import Any, TypeAlias

from .types import Array, Profile

ALIGN: int
KINDS: dict[str, int]
OPERATIONS: dict[str, int]

_Wanted: TypeAlias = list[tuple[bool, bool, bool]]
_Found: TypeAlias = list[tuple[Any, Any, Any, Any]]

def available() -> list[str]: ...
def selected() -> str: ...
def select(name: str) -> None: ...
def apply_profile(profile: Profile, t: Array) -> None: ...
def add_squares(A: Array, rows: slice, columns: slice, out: Array, factor: float) -> None: ...
def pair_steps(K: Array, state: Array, tolerance: float, most: int) -> int: ...

class Formula:
    def __init__(
        self, nodes: list[tuple[str, float, Formula | None]], n: int, itemsize: int
    ) -> None: ...
    def gram(self, X: list[Array], out: Array, start: int, stop: int) -> None: ...
    def product(self, X: list[Array], W: Array, out: Array, start: int, stop: int) -> None: ...
    def both_ways(
        self, X: list[Array], W: Array, T: Array, start: int, stop: int
    ) -> tuple[Array, Array]: ...
    def fused(
        self,
        X: list[Array],
        y: Array | None,
        p: Array | None,
        unit: float,
        W: Array,
        intercept: Array,
        loss: object,
        weights: bool,
        wanted: _Wanted,
        start: int,
        stop: int,
    ) -> tuple[float, Array, Array | None, _Found]: ...
    def contract(
        self, X: list[Array], G: Array, wanted: _Wanted, start: int, stop: int
    ) -> tuple[float, _Found]: ...

class Centers(Formula):
    def __init__(self, profile: Profile, scales: tuple[float, ...], Z: Array) -> None: ...
    def measure_rows_from(self, origin: Array) -> None: ...
