"""The loops over a local model's cells: gathering their rows, solving them, and blending them."""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from . cimport core
from .tiles cimport Formula, allocated, current_table

import numpy as np

GROUP, BLENDED = core.RK_GROUP, core.RK_NEAREST - 1
# A model keeps about this many bytes of packed cells, for calls with few queries.
cdef Py_ssize_t KEPT_BYTES = 1 << 27


cdef class AnchorIndex:
    """Points in groups of GROUP, as [group][feature][lane], and the groups' boxes alike."""

    cdef core.rk_anchors spec
    cdef const core.rk_table *table
    cdef Py_ssize_t count
    cdef object arrays

    def __init__(self, const double[:, :, ::1] points, const double[:, :, ::1] low,
                 const double[:, :, ::1] high, Py_ssize_t count):
        self.arrays, self.count, self.table = (points, low, high), count, current_table()
        self.spec = core.rk_anchors(
            points.shape[0], points.shape[1], &points[0, 0, 0], &low[0, 0, 0], &high[0, 0, 0])

    def blend(self, const double[:, ::1] X, int32_t[:, ::1] nearest, double[:, ::1] squares,
              double[:, ::1] shares):
        """Each row's nearest anchors, their squared distances, and the shares of all but the last.

        A lane that only pads a group is so far away that it gets no share. It is given as anchor 0.
        """
        cdef Py_ssize_t i, j, m = X.shape[0], last = core.RK_NEAREST - 1
        cdef double total, lead
        cdef int status
        if not m:
            return
        with nogil:
            status = self.table.nearest(&self.spec, &X[0, 0], m, &nearest[0, 0], &squares[0, 0])
            for i in range(0 if status else m):
                total = 1e-300
                for j in range(last):
                    lead = (squares[i, last] - squares[i, j]) / (squares[i, last] + 1e-300)
                    shares[i, j] = lead * lead
                    total += shares[i, j]
                for j in range(last):
                    shares[i, j] /= total
                for j in range(last + 1):
                    if nearest[i, j] >= self.count:
                        nearest[i, j] = 0
        allocated(status)


def solve_gram(const double[:, ::1] K, const double[::1] noise, const double[:, ::1] y,
               Py_ssize_t kept, double[:, ::1] weights, double[:, ::1] predictions,
               double[::1] variances):
    """One cell of `CellKernel.solve`, for a kernel whose matrix the caller has computed."""
    cdef const core.rk_table *table = current_table()
    cdef core.rk_cell cell = core.rk_cell(
        K.shape[0], kept, y.shape[1], K.shape[1], &K[0, 0], &noise[0], &y[0, 0], &weights[0, 0],
        &predictions[0, 0], &variances[0], NULL, NULL, NULL, NULL)
    cdef int status
    with nogil:
        status = table.solve_cell(&cell)
    allocated(status)


cdef struct Leaf:
    const double *points
    const double *scale
    const double *queries
    # The rows of one cell, and some of the queries, gathered.
    double *own
    double *asked
    core.rk_centers packed


cdef class Workspace:
    """A copy of a formula whose leaves can take one cell's rows after another, for one thread."""

    cdef const core.rk_table *table
    cdef Py_ssize_t size
    cdef core.rk_node *nodes
    cdef Leaf *leaves
    cdef const void **X

    def __cinit__(self, CellKernel kernel, Py_ssize_t queries):
        cdef Py_ssize_t s, d
        self.table, self.size = kernel.formula.table, kernel.formula.size
        self.nodes = <core.rk_node *>calloc(self.size, sizeof(core.rk_node))
        self.leaves = <Leaf *>calloc(self.size, sizeof(Leaf))
        self.X = <const void **>calloc(self.size, sizeof(void *))
        allocated(not (self.nodes and self.leaves and self.X))
        for s in range(self.size):
            self.nodes[s], self.leaves[s] = kernel.formula.nodes[s], kernel.leaves[s]
            if d := self.leaves[s].packed.d:
                self.nodes[s].centers = &self.leaves[s].packed
                self.leaves[s].own = <double *>malloc((kernel.most + queries) * d * sizeof(double))
                allocated(self.leaves[s].own == NULL)
                self.leaves[s].asked = self.leaves[s].own + kernel.most * d

    def __dealloc__(self):
        cdef Py_ssize_t s
        for s in range(self.size if self.leaves else 0):
            free(self.leaves[s].packed.memory)
            free(self.leaves[s].own)
        free(self.nodes)
        free(self.leaves)
        free(self.X)

    cdef int gather(self, const int32_t *members, Py_ssize_t n) noexcept nogil:
        """Make these points the centres."""
        cdef Py_ssize_t s, i, j, d
        cdef const double *row
        cdef Leaf *leaf
        for s in range(self.size):
            leaf, d = &self.leaves[s], self.leaves[s].packed.d
            if self.nodes[s].operation == core.RK_LEAF:
                for i in range(n):
                    row = leaf.points + members[i] * d
                    for j in range(d):  # a call of memcpy would take longer than a short row does
                        leaf.own[i * d + j] = row[j]
                free(leaf.packed.memory)
                leaf.packed.n, leaf.packed.memory = n, NULL
                if self.table.pack(&leaf.packed, leaf.scale, leaf.own):
                    return -1
        return 0

    cdef int upper_gram(self, Py_ssize_t n, double *K) noexcept nogil:
        cdef Py_ssize_t s, top = 0
        cdef core.rk_block block
        while top < n:
            for s in range(self.size):
                self.X[s] = self.leaves[s].own + top * self.leaves[s].packed.d
            block = core.rk_block(self.nodes, self.X, self.size, min(core.RK_ALIGN, n - top),
                                  top, n)
            if self.table.block_gram(&block, K + top * n + top, n):
                return -1
            top += core.RK_ALIGN
        return 0


cdef class CellKernel:
    """A built-in kernel on dense points, of which cell c has `members[starts[c]:starts[c + 1]]`.

    `formula` is the kernel with any centres. `points` and `scales` have an entry for each leaf.
    """

    cdef Formula formula
    cdef object arrays  # keeps alive what the leaves point to
    cdef Leaf *leaves  # for each node
    cdef const int64_t[::1] starts
    cdef const int32_t[::1] members
    cdef Py_ssize_t most
    # For each cell and node, the packed centres if they are kept. An entry never changes again.
    cdef core.rk_centers *kept
    cdef Py_ssize_t n_kept, room

    def __init__(self, Formula formula, list points, list scales, starts, members):
        cdef const double[:, ::1] rows
        cdef const double[::1] scale
        cdef Py_ssize_t s
        self.formula, self.arrays = formula, (points, scales)
        self.starts, self.members, self.most = starts, members, max(np.diff(starts).max(), 1)
        self.leaves = <Leaf *>calloc(formula.size, sizeof(Leaf))
        self.kept = <core.rk_centers *>calloc(len(starts) * formula.size, sizeof(core.rk_centers))
        allocated(self.leaves == NULL or self.kept == NULL)
        self.n_kept, self.room = len(starts) * formula.size, KEPT_BYTES
        pairs = zip(points, scales)
        for s in range(formula.size):
            if formula.nodes[s].centers:
                rows, scale = next(pairs)
                self.leaves[s].points, self.leaves[s].scale = &rows[0, 0], &scale[0]
                self.leaves[s].packed.profile = formula.nodes[s].centers.profile
                self.leaves[s].packed.d = formula.nodes[s].centers.d

    def __dealloc__(self):
        cdef Py_ssize_t at
        for at in range(self.n_kept):
            free(self.kept[at].memory)
        free(self.kept)
        free(self.leaves)

    cdef int keep(self, Workspace space, Py_ssize_t c) except -1:
        """Keep a cell's packed centres, if there is room. The GIL keeps other threads out."""
        cdef Py_ssize_t s, n = self.starts[c + 1] - self.starts[c]
        cdef core.rk_centers *own = self.kept + c * space.size
        if own[0].n or not n or self.room <= 0:
            return 0
        allocated(space.gather(&self.members[self.starts[c]], n))
        for s in range(space.size):
            own[s], space.leaves[s].packed.memory = space.leaves[s].packed, NULL
            self.room -= 2 * n * (own[s].d + 1) * sizeof(double)
        own[0].n = n
        return 0

    def solve(self, Py_ssize_t first, Py_ssize_t last, const double[::1] noise,
              const double[:, ::1] y, const int64_t[::1] held_starts, double[:, ::1] weights,
              double[:, ::1] predictions, double[::1] variances):
        """Solve (K + diag(noise)) weights = y in each of a range of cells.

        `noise` and y have a row for each point, and `weights` for each member. The last members of
        cell c are also predicted from its others, into the rows from `held_starts[c]` on. If y is
        None, it is 1 at each cell's last member and 0 at the others.
        """
        cdef Workspace space = Workspace(self, 0)
        cdef Py_ssize_t c, i, n, k = weights.shape[1], most = self.most + 1
        cdef double[::1] K = np.empty(most * most), own_noise = np.empty(most)
        cdef double[:, ::1] own_y = np.empty((most, k))
        cdef const int32_t *rows
        cdef core.rk_cell cell
        cdef int status = 0
        with nogil:
            for c in range(first, last):
                n, rows = self.starts[c + 1] - self.starts[c], &self.members[self.starts[c]]
                for i in range(n):
                    own_noise[i] = noise[rows[i]]
                    if y is None:
                        own_y[i, 0] = i == n - 1
                    else:
                        memcpy(&own_y[i, 0], &y[rows[i], 0], k * sizeof(double))
                cell = core.rk_cell(
                    n, n - held_starts[c + 1] + held_starts[c], k, n, &K[0], &own_noise[0],
                    &own_y[0, 0], &weights[self.starts[c], 0], &predictions[held_starts[c], 0],
                    &variances[held_starts[c]], NULL, NULL, NULL, NULL)
                if n and not status:
                    status = (space.gather(rows, n) or space.upper_gram(n, &K[0])
                              or space.table.solve_cell(&cell))
        allocated(status)

    def product(self, list queries, const int32_t[:, ::1] cells, const Py_ssize_t[::1] order,
                const double[:, ::1] weights, double[:, ::1] out, bint keep):
        """For each e in `order`, set out[e] to the function of cell `cells[divmod(e, BLENDED)]` at
        the query e // BLENDED. Entries of one cell should follow each other in `order`.

        Packing a cell takes longer than a few queries do, so with `keep` it is done only once.
        """
        cdef Workspace space = Workspace(self, min(order.shape[0], self.most))
        cdef const double[:, ::1] rows
        cdef Py_ssize_t at = 0, c, i, s, d, n, count, k = weights.shape[1], gathered = -1
        cdef Py_ssize_t each = core.RK_NEAREST - 1
        leaves = iter(queries)
        for s in range(space.size):
            if space.leaves[s].packed.d:
                rows = next(leaves)
                space.leaves[s].queries = &rows[0, 0] if rows.shape[0] else NULL
        for i in range(order.shape[0] if keep else 0):
            self.keep(space, cells[order[i] // each, order[i] % each])
        cdef double *f = <double *>malloc((min(order.shape[0], self.most) + 1) * k * sizeof(double))
        cdef core.rk_block block
        cdef core.rk_products wanted
        cdef bint is_kept
        cdef int status = f == NULL
        with nogil:
            while at < order.shape[0] and not status:
                c, count = cells[order[at] // each, order[at] % each], 1
                while (at + count < order.shape[0] and count < self.most
                       and cells[order[at + count] // each, order[at + count] % each] == c):
                    count += 1
                n = self.starts[c + 1] - self.starts[c]
                is_kept = keep and self.kept[c * space.size].n
                if n and c != gathered and not is_kept:
                    status, gathered = space.gather(&self.members[self.starts[c]], n), c
                for s in range(space.size):
                    d, space.X[s] = space.leaves[s].packed.d, space.leaves[s].asked
                    if d:
                        space.nodes[s].centers = (
                            self.kept + c * space.size + s if is_kept else &space.leaves[s].packed)
                    for i in range(count if d else 0):
                        memcpy(space.leaves[s].asked + i * d,
                               space.leaves[s].queries + order[at + i] // each * d,
                               d * sizeof(double))
                if n and not status:
                    block = core.rk_block(space.nodes, space.X, space.size, count, 0, n)
                    wanted = core.rk_products(k, &weights[self.starts[c], 0], NULL, f, NULL, NULL,
                                              NULL, 0, 0, NULL, NULL)
                    status = space.table.block_product(&block, &wanted)
                    for i in range(count):
                        memcpy(&out[order[at + i], 0], f + i * k, k * sizeof(double))
                at += count
        free(f)
        allocated(status)
