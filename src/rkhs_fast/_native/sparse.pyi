from .types import Array, Points

class Centers:
    def __init__(
        self, kind: str, scale: Array, Z: Points, features: Array, narrow: Points
    ) -> None: ...
    def arguments(self, rows: Points, start: int, stop: int) -> Array: ...
