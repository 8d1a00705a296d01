"""The losses V(f, y) with their derivatives, as the fused pass calls them."""

from libc.math cimport INFINITY, NAN, copysign, exp, expm1, fabs, fmax, fmin, log, log1p, sqrt

import numpy as np

# To a solver, a loss above this is infinite: its step went too far, and sums of squares of such
# numbers would overflow.
cdef double largest = 1e100
LARGEST = largest


cdef class Pointwise:
    """Abstract. A subclass here overrides `term`, or `row` if it couples the outputs."""

    def __cinit__(self):
        if type(self) is Pointwise or not type(self).__module__.endswith("_native.pointwise"):
            raise TypeError(
                f"{type(self).__name__} defines no loss: Pointwise is abstract, and its methods "
                "can be overridden only in the library's own native code")

    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        """Return V, replace f by dV/df, and store the second derivative."""
        return NAN

    cdef double row(self, double *f, const double *y, Py_ssize_t k,
                    double *curvature) noexcept nogil:
        cdef double value = 0
        cdef Py_ssize_t o
        for o in range(k):
            value += self.term(f + o, y[o], curvature + o)
        return value

    def evaluate(self, predictions, const double[:, ::1] y):
        """V for each row, and its first and second derivatives in each prediction."""
        slopes = np.array(predictions, dtype=np.float64, order="C")
        if slopes.shape != (y.shape[0], y.shape[1]):
            raise ValueError("predictions and y differ in shape")
        values, curvatures = np.empty(len(slopes)), np.empty_like(slopes)
        cdef double[::1] value = values
        cdef double[:, ::1] f = slopes, curvature = curvatures
        cdef Py_ssize_t i
        with nogil:
            for i in range(f.shape[0]):
                value[i] = self.row(&f[i, 0], &y[i, 0], f.shape[1], &curvature[i, 0])
        return values, slopes, curvatures


cdef class Pairing(Pointwise):
    """V = y f, whose gradients are the products of y with K's."""

    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double value = y * f[0]
        f[0], curvature[0] = y, 0
        return value


cdef class Square(Pointwise):
    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double error = f[0] - y
        f[0], curvature[0] = 2 * error, 2
        return error * error


cdef class Huber(Pointwise):
    cdef double delta

    def __init__(self, delta):
        self.delta = delta

    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double error = f[0] - y
        cdef double clipped = fmax(fmin(error, self.delta), -self.delta)
        f[0], curvature[0] = 2 * clipped, 2 if clipped == error else 0
        return clipped * (2 * error - clipped)


cdef class Logistic(Pointwise):
    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double margin = y * f[0]
        cdef double tail = exp(-fabs(margin))
        f[0] = -y * (tail if margin > 0 else 1) / (1 + tail)
        curvature[0] = tail / ((1 + tail) * (1 + tail))
        return log1p(tail) + fmax(-margin, 0)


cdef class Poisson(Pointwise):
    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double mean = exp(f[0])
        cdef double value = mean - y * f[0]
        f[0], curvature[0] = mean - y, mean
        return value


cdef class Deviance(Pointwise):
    """Poisson's V less its least value, y - y ln y."""

    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double r = f[0] - log(y) if y > 0 else 0
        cdef double slope = y * expm1(r) if y > 0 and r < 1 else exp(f[0]) - y
        if slope > largest * (1 + y):
            f[0], curvature[0] = 0, 0
            return INFINITY
        curvature[0] = slope + y if r > -1 else exp(f[0])
        f[0] = slope
        return slope - y * r


cdef class Softmax(Pointwise):
    """The curvature is the diagonal of the row's Hessian."""

    cdef double row(self, double *f, const double *y, Py_ssize_t k,
                    double *curvature) noexcept nogil:
        cdef Py_ssize_t o, best = 0
        for o in range(k):
            best = o if f[o] > f[best] else best
        # The other classes are summed apart, so that a confident row keeps its digits.
        cdef double top = f[best], rest = 0, value = 0, probability
        for o in range(k):
            if o != best:
                value += y[o] * (top - f[o])
                f[o] = exp(f[o] - top)
                rest += f[o]
        cdef double share = 1 / (1 + rest)
        for o in range(k):
            probability = f[o] * share
            f[o], curvature[o] = probability - y[o], probability * (1 - probability)
        f[best], curvature[best] = (1 - y[best]) - rest * share, rest * share * share
        return value + log1p(rest)


cdef class Kinked(Pointwise):
    """V = max of alpha (y - f) - epsilon |alpha| over alpha in [low, high].

    With `margin` the interval is from 0 to y. A positive `width` rounds each corner by a
    logarithmic barrier on alpha, which keeps -dV/df strictly inside the interval.
    """

    cdef double low, high, epsilon, width
    cdef bint margin

    def __init__(self, low, high, epsilon, margin, width):
        self.low, self.high, self.epsilon = low, high, epsilon
        self.margin, self.width = margin, width

    cdef double term(self, double *f, double y, double *curvature) noexcept nogil:
        cdef double r = y - f[0]
        f[0], curvature[0] = 0, 0
        if self.margin:
            return corner(r, fmin(y, 0), fmax(y, 0), self.width, f, curvature)
        if self.epsilon == 0:
            return corner(r, self.low, self.high, self.width, f, curvature)
        return (corner(r - self.epsilon, 0, self.high, self.width, f, curvature)
                + corner(r + self.epsilon, self.low, 0, self.width, f, curvature))


cdef inline double corner(double r, double low, double high, double width,
                          double *slope, double *curvature) noexcept nogil:
    """max(low r, high r), rounded over `width`; adds its derivatives in f = y - r."""
    cdef double middle = (high + low) / 2, half = (high - low) / 2, root
    if width == 0:
        slope[0] -= middle + (copysign(half, r) if r != 0 else 0)
        return middle * r + half * fabs(r)
    root = sqrt(r * r + width * width)
    slope[0] -= middle + half * r / (width + root)
    curvature[0] += half * width / (root * (width + root))
    return middle * r + half * (root - width * log(0.5 + 0.5 * root / width))
