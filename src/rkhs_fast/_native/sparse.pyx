"""The profile's arguments between sparse rows, through an index of the centres by feature."""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t

import numpy as np

cdef enum:
    DOT, SQUARED, L1

# |x| + |z| less what they share is kept while it is at least this part of |x| + |z|.
cdef double CANCELLED = 1. / 64


cdef class Compressed:
    """The arrays of a canonical CSR or CSC matrix."""

    cdef const int64_t[::1] starts, indices
    cdef const double[::1] values

    def __init__(self, matrix):
        self.starts = np.ascontiguousarray(matrix.indptr, dtype=np.int64)
        self.indices = np.ascontiguousarray(matrix.indices, dtype=np.int64)
        self.values = np.ascontiguousarray(matrix.data, dtype=np.float64)


cdef inline double size(double value, int metric) noexcept nogil:
    return fabs(value) if metric == L1 else value * value


cdef inline int64_t count_below(const int64_t *ascending, int64_t count,
                                int64_t limit) noexcept nogil:
    cdef int64_t low = 0, middle
    if ascending[count - 1] < limit:
        return count
    while low < count and ascending[low] < limit:
        middle = (low + count) // 2
        if ascending[middle] < limit:
            low = middle + 1
        else:
            count = middle
    return low


@cython.final
cdef class Centers:
    """Nothing here grows with the number of features, unless each has its own scale.

    `narrow` holds the columns `features` of Z, and `scale` is one number or one per feature.
    """

    cdef Compressed by_row, by_feature
    # The features f with f >> shift = h are features[buckets[h]:buckets[h + 1]].
    cdef const int64_t[::1] features, buckets
    cdef int shift
    cdef int64_t d
    cdef const double[::1] inverses
    cdef int64_t stride  # of the inverses: 0 if all features share one
    cdef double[::1] norms
    cdef int metric

    def __init__(self, str kind, scale, Z, features, narrow):
        cdef Py_ssize_t j
        self.metric = {"polynomial": DOT, "laplacian_l1": L1}.get(kind, SQUARED)
        self.d, self.features = Z.shape[1], features
        self.shift = int(self.d // (4 * len(features))).bit_length()
        counts = np.bincount(features >> self.shift, minlength=(self.d >> self.shift) + 1)
        self.buckets = np.append(0, counts.cumsum())
        self.inverses = inverses = 1 / np.atleast_1d(scale)
        self.stride = len(inverses) > 1
        scaled = narrow.tocsc()
        factors = np.repeat(inverses[features * self.stride], np.diff(scaled.indptr))
        scaled.data = scaled.data * factors
        self.by_row, self.by_feature = Compressed(Z), Compressed(scaled)
        self.norms = np.empty(Z.shape[0])
        for j in range(self.norms.shape[0]):
            self.norms[j] = self.norm(self.by_row, j)

    cdef inline double inverse(self, int64_t feature) noexcept nogil:
        return self.inverses[feature * self.stride]

    cdef inline int64_t place(self, int64_t feature) noexcept nogil:
        """The feature's index in `features`, or -1."""
        if self.features.shape[0] == self.d:
            return feature
        cdef int64_t at = self.buckets[feature >> self.shift]
        cdef int64_t end = self.buckets[(feature >> self.shift) + 1]
        if at < end:
            at += count_below(&self.features[at], end - at, feature)
        return at if at < end and self.features[at] == feature else -1

    cdef double norm(self, Compressed X, Py_ssize_t i) noexcept nogil:
        cdef double total = 0
        cdef int64_t a
        for a in range(X.starts[i], X.starts[i + 1]):
            total += size(X.values[a] * self.inverse(X.indices[a]), self.metric)
        return total

    cdef double distance(self, Compressed X, Py_ssize_t i, Compressed Z,
                         Py_ssize_t j) noexcept nogil:
        """By direct differences, merging the two rows' features."""
        cdef int64_t a = X.starts[i], b = Z.starts[j], end = self.d
        cdef int64_t in_x, in_z
        cdef double total = 0, gap
        while True:
            in_x = X.indices[a] if a < X.starts[i + 1] else end
            in_z = Z.indices[b] if b < Z.starts[j + 1] else end
            if in_x == end and in_z == end:
                return total
            gap = (X.values[a] if in_x <= in_z else 0) - (Z.values[b] if in_z <= in_x else 0)
            total += size(gap * self.inverse(min(in_x, in_z)), self.metric)
            a += in_x <= in_z
            b += in_z <= in_x

    cdef void add_shared(self, int64_t feature, double x, double *row, Py_ssize_t start,
                         Py_ssize_t stop) noexcept nogil:
        cdef int64_t column = self.place(feature)
        if column < 0:
            return
        cdef int64_t b, first = self.by_feature.starts[column]
        cdef int64_t count = self.by_feature.starts[column + 1] - first
        if count == 0:
            return
        cdef const int64_t *centers = &self.by_feature.indices[first]
        cdef const double *z = &self.by_feature.values[first]
        cdef int64_t low = count_below(centers, count, start)
        cdef int64_t high = count_below(centers, count, stop)
        x *= self.inverse(feature)
        if self.metric == L1:
            for b in range(low, high):
                row[centers[b] - start] += (fabs(x) + fabs(z[b]) - fabs(x - z[b])) / 2
        else:
            for b in range(low, high):
                row[centers[b] - start] += x * z[b]

    def arguments(self, rows, Py_ssize_t start, Py_ssize_t stop):
        """t(x, z) for each CSR row x and each centre z in Z[start:stop]."""
        if rows.shape[1] != self.d or not 0 <= start <= stop <= len(self.norms):
            raise ValueError("the rows or the range do not fit the centres")
        result = np.zeros((rows.shape[0], stop - start))
        cdef double[:, ::1] t = result
        cdef Compressed X = Compressed(rows)
        cdef Py_ssize_t i, j
        cdef int64_t a
        cdef double norm, both
        with nogil:
            for i in range(t.shape[0]):
                for a in range(X.starts[i], X.starts[i + 1]):
                    self.add_shared(X.indices[a], X.values[a], &t[i, 0], start, stop)
                if self.metric == DOT:
                    continue
                norm = self.norm(X, i)
                for j in range(t.shape[1]):
                    both = norm + self.norms[start + j]
                    t[i, j] = both - 2 * t[i, j]
                    if not t[i, j] > CANCELLED * both:
                        t[i, j] = self.distance(X, i, self.by_row, start + j)
        return result
