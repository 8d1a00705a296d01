"""Gauss and Newton's matrix for the units of a radial kernel: J'J, a block of rows at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._linalg import dense
from ..._native import jacobian, tiles
from ..._native.types import Array, Profile
from ..._runtime import threads

#: Rows of J are made this many at a time, while their part of K is in cache.
_BLOCK = 128
#: This many are multiplied at a time, which lets BLAS run at its full rate.
HEIGHT = 2048
#: Up to this order each thread has its own J'J; beyond it they share the work on one.
_OWN = 640


class Units(NamedTuple):
    """f(u) = sum_j W[:, j] phi(|u - Z[:, j]|^2) / phi(0).

    `extra` parameters move u; or with `stretch`, they scale u and Z together.
    """

    profile: Profile
    Z: Array
    W: Array
    extra: int
    stretch: bool

    @property
    def size(self) -> int:
        """The order of J'J. `_native/jacobian.pyx` gives the order of its unknowns."""
        return self.Z.size + self.extra + self.W.size + len(self.W)

    def derivatives(self, U: Array, count: int) -> Array:
        """phi and its first `count` - 1 derivatives, for each row and centre."""
        phi = jacobian.arguments(U, self.Z, count)
        t, height = phi[0].copy(), np.zeros((1, 1))
        tiles.apply_profile(self.profile, height)
        tiles.apply_profile(self.profile, phi.reshape(-1, phi.shape[2]))
        jacobian.differences(phi, t, height[0, 0])
        return phi

    def squares(
        self, U: Array, directions: Array, chain: Callable[[slice, Array], Array], reg: float
    ) -> Array:
        """The lower triangle of J'J plus the penalty's part, in float32.

        J has a row for each row i of U and s in `directions[:, i]`: the gradient of s . f(u_i).
        `chain` turns that in some rows of U into the gradient in the extra parameters.
        """
        size, count, (_, Z, W, extra, stretch) = self.size, len(directions), self

        def term(task: slice) -> Array:
            total = np.zeros((size, size), np.float32)
            space = np.empty((min(task.stop - task.start, height), count, size), np.float32)
            for start in range(task.start, task.stop, height):
                J = space.reshape(-1)[: min(height, task.stop - start) * count * size]
                J = J.reshape(count, -1, size)

                def fill(part: slice, J: Array = J, start: int = start) -> None:
                    rows = slice(start + part.start, start + part.stop)
                    phi = self.derivatives(U[rows], 2)
                    for out, S in zip(J[:, part], directions[:, rows], strict=True):
                        G = jacobian.fill(out, phi, U[rows], Z, W, S, extra, stretch)
                        if extra:
                            out[:, Z.size : Z.size + extra] = chain(rows, G)

                block = max(_BLOCK, _BLOCK**2 // Z.shape[1])
                threads.run(fill, threads.slices(J.shape[1], block), parallel=size > _OWN)
                dense.add_squares(J.reshape(-1, size), total)
            return total

        height = max(1, HEIGHT // count)
        tasks = threads.split(len(U), count * size**2 / 4, least=size)
        H = threads.add_up(term, tasks if size <= _OWN else [slice(0, len(U))])
        phi = self.derivatives(np.ascontiguousarray(Z.T), 3)
        jacobian.add_penalty(H, phi, Z, W, reg, extra)
        return H
