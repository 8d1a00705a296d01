"""Radial basis interpolation on many small sets of neighbours, each with its own polynomial."""

from libc.math cimport fabs

from . cimport core
from .tiles cimport as_profile, current_table

import numpy as np


def solve_neighbourhoods(tuple profile, const double[:, :, ::1] points,
                         const double[:, :, ::1] basis, const double[:, ::1] noise,
                         double[:, :, ::1] y, double[::1] pivots):
    """Overwrite each y by the solution of [[K + diag(noise), H], [H', 0]] x = y.

    A set has n `points` in units of the length scale, and H is its `basis`. K is scaled to a
    largest entry of 1, and `pivots` gets each system's least pivot at that scale.
    """
    cdef const core.rk_table *table = current_table()
    cdef core.rk_profile shape = as_profile(profile)
    cdef Py_ssize_t n = points.shape[1], d = points.shape[2], size = y.shape[1], k = y.shape[2]
    cdef Py_ssize_t q, i, j, a, at, width = core.RK_GROUP * (1 + (size + k) // core.RK_GROUP)
    cdef double[::1] K = np.empty(n * (n + 1) // 2)
    space = np.zeros((size + 1) * width)  # its rows are to start on cache lines
    cdef double[:, ::1] A = space[-space.ctypes.data // 8 % 8:][:size * width].reshape(size, width)
    cdef double gap, square, largest
    with nogil:
        for q in range(points.shape[0]):
            at = 0
            for i in range(n):
                for j in range(i + 1):
                    square = 0
                    for a in range(d):
                        gap = points[q, i, a] - points[q, j, a]
                        square += gap * gap
                    K[at] = square
                    at += 1
            table.apply(&shape, &K[0], at)
            largest = 0
            for i in range(at):
                largest = max(largest, fabs(K[i]))
            largest, at = largest or 1, 0
            for i in range(size):
                for j in range(i + 1):
                    if i < n:
                        A[i, j] = (K[at] + (noise[q, i] if i == j else 0)) * (1 / largest)
                        at += 1
                    else:
                        A[i, j] = basis[q, j, i - n] if j < n else 0
                    A[j, i] = A[i, j]
                for a in range(k):
                    A[i, size + a] = y[q, i, a]
            pivots[q] = table.eliminate(&A[0, 0], size, k, width)
            for i in range(size):
                for a in range(k):
                    y[q, i, a] = A[i, size + a] / (largest if i < n else 1)
