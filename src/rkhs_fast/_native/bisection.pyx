"""Recursive bisection of points along their principal directions."""

from libc.math cimport fabs, rint, sqrt
from libc.stdint cimport int64_t

import numpy as np

cdef enum:
    # The power method takes few steps, since a cut needs a wide spread but not the widest.
    POWER_STEPS = 6
    # About this many rows show in which direction to cut.
    EXAMINED_ROWS = 256
    # Positions along that direction are rounded to this many steps, so that ties stay ties whatever
    # the features' units.
    RESOLUTION = 1 << 20


cdef struct Work:
    const double *points
    Py_ssize_t d
    # These have an entry for each feature.
    double *middle
    double *direction
    double *next
    # These have an entry for each point.
    double *along
    int64_t *keys
    int64_t *spare


cdef inline double position(const Work *work, int64_t row) noexcept nogil:
    cdef const double *x = work.points + row * work.d
    cdef double total = 0
    cdef Py_ssize_t k
    for k in range(work.d):
        total += (x[k] - work.middle[k]) * work.direction[k]
    return total


cdef void find_direction(Work *work, const int64_t *rows, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i, k, d = work.d, step = (n + EXAMINED_ROWS - 1) // EXAMINED_ROWS
    cdef Py_ssize_t count = (n + step - 1) // step
    cdef const double *x
    cdef double along, largest
    for k in range(d):
        work.middle[k], work.direction[k] = 0, sqrt(1.0 + k)
    for i in range(count):
        x = work.points + rows[i * step] * d
        for k in range(d):
            work.middle[k] += x[k] / count
    for _ in range(POWER_STEPS):
        for k in range(d):
            work.next[k] = 0
        for i in range(count):
            x, along = work.points + rows[i * step] * d, position(work, rows[i * step])
            for k in range(d):
                work.next[k] += along * (x[k] - work.middle[k])
        largest = 1e-300
        for k in range(d):
            largest = max(largest, fabs(work.next[k]))
        for k in range(d):
            work.direction[k] = work.next[k] / largest


cdef int64_t select(int64_t *keys, Py_ssize_t n, Py_ssize_t rank) noexcept nogil:
    """The key of this rank among distinct keys, which are reordered (Hoare's method)."""
    cdef Py_ssize_t low = 0, high = n, i, below
    cdef int64_t pivot, key
    cdef unsigned long long state = 0
    while True:
        state = state * 6364136223846793005ULL + 1442695040888963407ULL
        i = low + <Py_ssize_t>((state >> 24) % <unsigned long long>(high - low))
        pivot, below = keys[i], low
        keys[i] = keys[high - 1]
        for i in range(low, high - 1):  # without a branch, which would be mispredicted
            key = keys[i]
            keys[i] = keys[below]
            keys[below] = key
            below += key < pivot
        if below == rank:
            return pivot
        keys[high - 1] = keys[below]
        if below < rank:
            low = below + 1
        else:
            high = below


cdef void cut(Work *work, int64_t *rows, Py_ssize_t n, int64_t *sizes,
              Py_ssize_t count) noexcept nogil:
    """Reorder the rows into `count` blocks. Each side of a cut keeps its order."""
    cdef Py_ssize_t i, first = n * (count // 2) // count, left = 0, right = first
    cdef double largest = 1e-300, share
    cdef int64_t limit
    cdef bint goes_left
    if count == 1:
        sizes[0] = n
        return
    find_direction(work, rows, n)
    for i in range(n):
        work.along[i] = position(work, rows[i])
        largest = max(largest, fabs(work.along[i]))
    for i in range(n):
        share = work.along[i] / largest
        work.keys[i] = <int64_t>rint(RESOLUTION * share if fabs(share) <= 1 else 0) * n + i
        work.spare[i] = work.keys[i]
    limit = select(work.spare, n, first)
    for i in range(n):
        goes_left = work.keys[i] < limit
        work.spare[left if goes_left else right] = rows[i]
        left += goes_left
        right += not goes_left
    for i in range(n):
        rows[i] = work.spare[i]
    cut(work, rows, first, sizes, count // 2)
    cut(work, rows + first, n - first, sizes + count // 2, count - count // 2)


def bisect(const double[:, ::1] points, Py_ssize_t count):
    """An order of the points that puts them in `count` equal blocks, and those blocks' sizes."""
    cdef Py_ssize_t m = points.shape[0], d = points.shape[1]
    if not 1 <= count <= m:
        raise ValueError("every block needs a point")
    order, sizes = np.arange(m, dtype=np.int64), np.empty(count, np.int64)
    cdef int64_t[::1] rows = order, found = sizes
    cdef double[:, ::1] vectors = np.empty((3, d))
    cdef double[::1] along = np.empty(m)
    cdef int64_t[:, ::1] keys = np.empty((2, m), np.int64)
    cdef Work work = Work(&points[0, 0], d, &vectors[0, 0], &vectors[1, 0], &vectors[2, 0],
                          &along[0], &keys[0, 0], &keys[1, 0])
    with nogil:
        cut(&work, &rows[0], m, &found[0], count)
    return order, sizes
