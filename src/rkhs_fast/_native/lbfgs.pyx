"""Preconditioned L-BFGS.

scipy's takes no preconditioner, and cannot hand an evaluation the point it set out from.
"""

from libc.math cimport fabs, fmax, fmin

import numpy as np

# The steps remembered, and the most evaluations in one line search.
cdef enum:
    MEMORY = 20
    TRIALS = 25

# Wolfe's conditions: the share of the predicted fall that a step must reach, and of the first
# slope that may remain. Amid noise, a slope may instead have turned by the third share.
cdef double SUFFICIENT = 1e-4, STEEP = 0.9, TURNED = 0.8
# A fall of less than this share of the value is rounding.
cdef double ROUNDING = 1e-14


cdef class Point:
    """x and the gradient are contiguous float64 arrays of one shape."""

    cdef readonly object x, gradient, detail
    cdef readonly double value
    cdef const double[::1] at, slope

    def __init__(self, x, double value, gradient, detail):
        self.x, self.value, self.gradient, self.detail = x, value, gradient, detail
        self.at, self.slope = x.ravel(), gradient.ravel()

    @classmethod
    def __class_getitem__(cls, detail):
        return cls


cdef inline double dot(const double *a, const double *b, Py_ssize_t n) noexcept nogil:
    cdef double even = 0, odd = 0
    cdef Py_ssize_t i
    for i in range(0, n - 1, 2):
        even += a[i] * b[i]
        odd += a[i + 1] * b[i + 1]
    return even + odd + (a[n - 1] * b[n - 1] if n % 2 else 0)


cdef inline void add(double *to, double factor, const double *a, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        to[i] += factor * a[i]


cdef class Memory:
    """The last steps, and the changes in the gradient that they made."""

    cdef double[:, ::1] steps, changes
    cdef double curvatures[MEMORY]
    cdef Py_ssize_t first, count, n

    def __init__(self, Py_ssize_t size):
        self.steps, self.changes = np.empty((2, MEMORY, size))
        self.n = size

    cdef void add(self, Point before, Point after) noexcept:
        cdef Py_ssize_t i, at = (self.first + self.count) % MEMORY
        cdef double curvature = 0
        for i in range(self.n):
            curvature += (after.at[i] - before.at[i]) * (after.slope[i] - before.slope[i])
        if not curvature > 0:
            return
        for i in range(self.n):
            self.steps[at, i] = after.at[i] - before.at[i]
            self.changes[at, i] = after.slope[i] - before.slope[i]
        self.curvatures[at] = curvature
        if self.count == MEMORY:
            self.first = (self.first + 1) % MEMORY
        else:
            self.count += 1

    cdef object direction(self, Point point, precondition):
        """Minus the inverse Hessian times the gradient, by the two-loop recursion."""
        cdef double shares[MEMORY]
        cdef Py_ssize_t age, at = 0, n = self.n
        cdef double bend
        result = np.negative(point.gradient, order="C")
        cdef double[::1] v = result.ravel()
        cdef const double[::1] image
        for age in reversed(range(self.count)):
            at = (self.first + age) % MEMORY
            shares[at] = dot(&self.steps[at, 0], &v[0], n) / self.curvatures[at]
            add(&v[0], -shares[at], &self.changes[at, 0], n)
        result = np.ascontiguousarray(precondition(result, point))
        v = result.ravel()
        if self.count:
            at = (self.first + self.count - 1) % MEMORY
            image = precondition(np.reshape(self.changes[at], result.shape), point).ravel()
            bend = dot(&self.changes[at, 0], &image[0], n)
            add(&v[0], self.curvatures[at] / bend - 1 if bend else 0, &v[0], n)
        for age in range(self.count):
            at = (self.first + age) % MEMORY
            bend = dot(&self.changes[at, 0], &v[0], n) / self.curvatures[at]
            add(&v[0], shares[at] - bend, &self.steps[at, 0], n)
        return result


def lbfgs(evaluate, precondition, Point point, *, double noise=0, Point before=None):
    """Yield each step from `point`, until none lowers the value. The caller stops it sooner.

    Both functions are also given the current point. The first step tried is minus the
    preconditioned gradient, corrected by the step from `before` if that is given. Values that
    differ by less than `noise` are told apart by slopes.
    """
    cdef Memory memory = Memory(point.at.shape[0])
    if before is not None:
        memory.add(before, point)
    while True:
        found = line_search(evaluate, point, memory.direction(point, precondition), noise)
        if found is not None:
            memory.add(point, found)
            point = found
            yield point
        elif memory.count:
            memory.count = 0
        else:
            return


cdef Point line_search(evaluate, Point start, direction, double noise):
    """A point that meets the weak Wolfe conditions, or else the furthest that is lower."""
    cdef const double[::1] along = direction.ravel()
    cdef Py_ssize_t n = along.shape[0]
    cdef double fall = -dot(&start.slope[0], &along[0], n), length = 1, slope, rise, width, bend
    cdef double low = 0, low_value = start.value, low_slope = -fall, high = 0, high_value = 0
    cdef Point trial, best = None
    for _ in range(TRIALS):
        if not length * fall > (0 if noise else ROUNDING * fabs(start.value)):
            break
        trial = evaluate(start.x + length * direction, start)
        slope, rise = dot(&trial.slope[0], &along[0], n), trial.value - start.value
        if not (rise < -SUFFICIENT * length * fall
                or (fabs(rise) < noise and slope < TURNED * fall)):
            high, high_value = length, trial.value
        elif slope < -STEEP * fall:
            low, low_value, low_slope, best = length, trial.value, slope, trial
        else:
            return trial
        if not high:
            length *= 4
            continue
        # The minimum of the parabola through both values and the low slope, kept off the ends.
        width = high - low
        bend = high_value - low_value - low_slope * width
        rise = -low_slope * width / (2 * bend) if bend > 0 else 0
        length = low + width * fmin(fmax(rise, 0.1), 0.7)
    return best
