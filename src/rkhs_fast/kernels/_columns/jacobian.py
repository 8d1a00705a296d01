"""Gauss and Newton's matrix for the units of a radial kernel: J'J, a block of rows at a time."""

from typing import NamedTuple

import numpy as np

from ..._linalg import dense
from ..._native import jacobian
from ..._native.types import Array, Profile
from ..._runtime import threads

#: Rows of J are made this many at a time, while their part of K is in cache.
_BLOCK = 128
#: This many are multiplied at a time, which lets BLAS run at its full rate.
HEIGHT = 2048
#: Up to this order each thread has its own J'J; beyond it they share the work on one.
_OWN = 640


class GaussNewton(NamedTuple):
    """f(u) = sum_j W[:, j] phi(|u - Z[:, j]|^2) / phi(0), with `extra` parameters of the kernel."""

    profile: Profile
    Z: Array
    W: Array
    extra: int

    def squares(self, U: Array, roots: Array, inputs: Array | None, reg: float) -> Array:
        """The lower triangle of J'J plus the penalty's part, in float32.

        `jacobian.fill` says what the rows of J are, and gives the order of its unknowns.
        """
        (profile, Z, W, extra), k = self, len(self.W)
        size, height = Z.size + extra + W.size + k, max(1, HEIGHT // k)
        block = max(_BLOCK, _BLOCK**2 // Z.shape[1])

        def term(task: slice) -> Array:
            total = np.zeros((size, size), np.float32)
            space = np.empty(k * min(task.stop - task.start, height) * size, np.float32)
            for start in range(task.start, task.stop, height):
                J = space[: k * min(height, task.stop - start) * size].reshape(k, -1, size)

                def fill(part: slice, J: Array = J, start: int = start) -> None:
                    rows = slice(start + part.start, start + part.stop)
                    own = None if inputs is None else inputs[rows]
                    jacobian.fill(J[:, part], profile, U[rows], Z, W, roots[rows], own, extra)

                threads.run(fill, threads.slices(J.shape[1], block), parallel=size > _OWN)
                dense.add_squares(J.reshape(-1, size), total)
            return total

        shared = [slice(0, len(U))]
        tasks = threads.split(len(U), k * size**2 / 4, least=size) if size <= _OWN else shared
        H = threads.add_up(term, tasks)
        jacobian.add_penalty(H, profile, Z, W, reg, extra)
        return H
