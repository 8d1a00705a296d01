"""The loops over the diagonal blocks of a kernel matrix: inverting each, and differentiating it."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from . cimport core
from .tiles cimport Formula, allocated, current_table

import numpy as np


def invert_gram(const double[:, ::1] K, const double[::1] noise, const double[:, ::1] y,
                double[:, ::1] weights, double[:, ::1] whitened, double[::1] pivots,
                double[::1] diagonal, double[::1] inverse):
    """Solve and invert K + diag(noise), as `rk_cell` says. The last two may be None.

    A pivot of 0 shows that the matrix is not positive definite to working precision.
    """
    cdef const core.rk_table *table = current_table()
    cdef Py_ssize_t n = K.shape[0]
    cdef core.rk_cell cell = core.rk_cell(
        n, n, y.shape[1], n, &K[0, 0], &noise[0], &y[0, 0], &weights[0, 0], NULL, NULL,
        &whitened[0, 0], &pivots[0], start_of(diagonal, 0), start_of(inverse, 0))
    cdef int status
    with nogil:
        status = table.solve_cell(&cell)
    allocated(status)


cdef inline double *start_of(double[::1] values, Py_ssize_t at) noexcept nogil:
    return NULL if values is None else &values[at]


cdef class DiagonalBlocks:
    """The blocks K(Z[span], Z[span]) of a formula, whose leaves see its centres Z as `inputs`.

    Each row of `places` has a span's start and stop, and where its inverse starts among them all.
    """

    cdef Formula formula
    cdef list inputs
    cdef const double **centers  # for each node that is a leaf
    cdef const int64_t[:, ::1] places
    cdef Py_ssize_t most

    def __init__(self, Formula formula, list inputs, places):
        cdef const double[:, ::1] rows
        cdef Py_ssize_t s
        self.formula, self.inputs, self.places = formula, inputs, places
        self.most = (places[:, 1] - places[:, 0]).max()
        self.centers = <const double **>calloc(formula.size, sizeof(double *))
        allocated(self.centers == NULL)
        leaves = iter(inputs)
        for s in range(formula.size):
            if formula.nodes[s].centers:
                rows = next(leaves)
                self.centers[s] = &rows[0, 0]

    def __dealloc__(self):
        free(self.centers)

    cdef core.rk_block rows(self, const void **X, Py_ssize_t first, Py_ssize_t count,
                            Py_ssize_t stop) noexcept nogil:
        """`count` rows from `first` on, and the columns from there to `stop`."""
        cdef Py_ssize_t s
        for s in range(self.formula.size):
            if self.centers[s]:
                X[s] = self.centers[s] + first * self.formula.nodes[s].centers.d
        return core.rk_block(self.formula.nodes, X, self.formula.size, count, first, stop)

    def invert(self, Py_ssize_t first, Py_ssize_t last, const double[::1] noise,
               const double[:, ::1] y, double[:, ::1] weights, double[:, ::1] whitened,
               double[::1] pivots, double[::1] diagonal, double[::1] inverses):
        """`invert_gram` for a range of the blocks. The arrays have a row for each centre."""
        cdef double[::1] K = np.empty(self.most * self.most)
        cdef const void **X = <const void **>calloc(self.formula.size, sizeof(void *))
        cdef Py_ssize_t b, top, at, n
        cdef core.rk_block block
        cdef core.rk_cell cell
        cdef int status = X == NULL
        with nogil:
            for b in range(first, last):
                at, n, top = self.places[b, 0], self.places[b, 1] - self.places[b, 0], 0
                while top < n and not status:
                    block = self.rows(X, at + top, min(core.RK_ALIGN, n - top), at + n)
                    status = self.formula.table.block_gram(&block, &K[top * n + top], n)
                    top += core.RK_ALIGN
                cell = core.rk_cell(
                    n, n, y.shape[1], n, &K[0], &noise[at], &y[at, 0], &weights[at, 0], NULL, NULL,
                    &whitened[at, 0], &pivots[at], start_of(diagonal, at),
                    start_of(inverses, self.places[b, 2]))
                status = status or self.formula.table.solve_cell(&cell)
        free(X)
        allocated(status)

    def contract(self, Py_ssize_t first, Py_ssize_t last, double[::1] inverses,
                 const double[:, ::1] a, list found):
        """The gradients of sum(G * K) for a range of the blocks, where G = a'a - len(a) M^-1.

        G takes the place of the inverses. `found` holds three arrays for each node, or None: the
        gradients in the centres, and a row for each block of those in the scales and the shape.
        """
        cdef Py_ssize_t b, s, i, j, o, at, n, size = self.formula.size, k = a.shape[0]
        cdef const void **X = <const void **>calloc(size, sizeof(void *))
        cdef core.rk_node_gradients *whole = <core.rk_node_gradients *>calloc(
            2 * size, sizeof(core.rk_node_gradients))
        cdef core.rk_node_gradients *own = whole + size
        cdef core.rk_adjoint adjoint
        cdef core.rk_block block
        cdef double total = 0, factor
        cdef double *G
        cdef int status = X == NULL or whole == NULL
        for s in range(0 if status else size):
            whole[s] = core.rk_node_gradients(
                NULL, corner(found[s][0]), corner(found[s][1]), corner(found[s][2]))
        with nogil:
            for b in range(first, first if status else last):
                at, n = self.places[b, 0], self.places[b, 1] - self.places[b, 0]
                for i in range(n):
                    G = &inverses[self.places[b, 2] + i * n]
                    for j in range(n):
                        G[j] *= -k
                    for o in range(k):
                        factor = a[o, at + i]
                        for j in range(n):
                            G[j] += factor * a[o, at + j]
                for s in range(size):
                    j = self.formula.nodes[s].centers.d if self.centers[s] else 0
                    own[s] = core.rk_node_gradients(
                        NULL, shifted(whole[s].d_centers, at * j),
                        shifted(whole[s].d_log_scale, b * j), shifted(whole[s].d_log_shape, b * 2))
                adjoint = core.rk_adjoint(
                    NULL, 0, NULL, NULL, NULL, &inverses[self.places[b, 2]], n, &total)
                block = self.rows(X, at, n, at + n)
                status = status or self.formula.table.block_gradients(&block, &adjoint, own)
        free(X)
        free(whole)
        allocated(status)


cdef double *corner(double[:, ::1] matrix) noexcept:
    return NULL if matrix is None else &matrix[0, 0]


cdef inline double *shifted(double *values, Py_ssize_t count) noexcept nogil:
    return values + count if values else NULL
