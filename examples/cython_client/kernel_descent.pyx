# cython: boundscheck=False, wraparound=False
"""Train and use a small kernel model from nogil loops, through rkhs_fast's Cython API."""

cimport rkhs_fast.cython_api as rk

import numpy as np

if rk.api_version() < rk.API_VERSION:
    raise ImportError("kernel_descent was built against a newer rkhs_fast")


def descend(X, y, kernel, start, *, reg, loss="square", double rate=0.1, int steps=100):
    """Gradient descent on weights and centres together, from zero weights at `start`.

    Returns the centres, the weights, and the objective before each step.
    """
    cdef double[:, ::1] centers = np.array(start, np.float64, order="C")
    cdef Py_ssize_t step, j, f, n = centers.shape[0], d = centers.shape[1]
    cdef double[:, ::1] d_centers = np.empty((n, d))
    cdef double[::1] weights = np.zeros(n), d_weights = np.empty(n), history = np.empty(steps)
    cdef rk.Units units = rk.Units(n, d, 1, &weights[0], &centers[0, 0], NULL, NULL)
    cdef rk.Gradients gradients = rk.Gradients(&d_weights[0], &d_centers[0, 0], NULL, NULL)
    cdef int status = rk.OK

    cdef rk.Objective *objective = rk.objective_new(X, y, kernel, reg, loss, None)
    with nogil:
        for step in range(steps):
            status = rk.evaluate(objective, &units, &history[step], &gradients)
            if status != rk.OK:
                break
            for j in range(n):
                weights[j] -= rate * d_weights[j]
                for f in range(d):
                    centers[j, f] -= rate * d_centers[j, f]
    rk.objective_free(objective)
    rk.check(status)
    return np.asarray(centers), np.asarray(weights), np.asarray(history)


def predict(kernel, const double[:, ::1] X, const double[:, ::1] Z, const double[::1] weights):
    """K(X, Z) @ weights"""
    cdef double[::1] f = np.empty(X.shape[0])
    cdef rk.Centers *centers = pack(kernel, Z)
    cdef int status
    with nogil:
        status = rk.matvec(
            centers, &X[0, 0], X.shape[0], X.shape[1], &weights[0], weights.shape[0], 1, &f[0])
    rk.centers_free(centers)
    rk.check(status)
    return np.asarray(f)


def coverage(kernel, const double[:, ::1] X, const double[:, ::1] Z):
    """The largest kernel value of each row of X, from Gram blocks of 48 rows."""
    cdef Py_ssize_t start, count, i, j, m = X.shape[0], n = Z.shape[0]
    cdef double[:, ::1] block = np.empty((48, n))
    cdef double[::1] largest = np.full(m, -np.inf)
    cdef rk.Centers *centers = pack(kernel, Z)
    cdef int status = rk.OK
    with nogil:
        for start in range(0, m, 48):
            count = min(48, m - start)
            status = rk.gram(centers, &X[start, 0], count, X.shape[1], &block[0, 0], n)
            if status != rk.OK:
                break
            for i in range(count):
                for j in range(n):
                    largest[start + i] = max(largest[start + i], block[i, j])
    rk.centers_free(centers)
    rk.check(status)
    return np.asarray(largest)


cdef rk.Centers *pack(kernel, const double[:, ::1] Z) except NULL:
    cdef rk.Kernel *handle = rk.kernel_new(kernel, Z.shape[1])
    cdef rk.Centers *centers
    cdef int status = rk.centers_new(handle, &Z[0, 0], Z.shape[0], Z.shape[1], &centers)
    rk.kernel_free(handle)
    rk.check(status)
    return centers
