from .types import Array, Profile

def solve_neighbourhoods(
    profile: Profile, points: Array, basis: Array, noise: Array, y: Array, pivots: Array
) -> None: ...
