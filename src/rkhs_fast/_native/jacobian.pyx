"""The derivatives of f = sum_j w_j phi(|u - z_j|^2) in its centres and weights, in float32.

They only shape a step, whose gradient is exact, so phi's slopes are finite differences. Columns
come in the order: centres by feature, `extra` ones for the caller, weights by output, intercepts.
Z and W are held transposed.
"""

from libc.math cimport fabs, sqrt
from libc.string cimport memset

from .core cimport rk_flush_subnormals, rk_restore_subnormals

import numpy as np

from .tiles import apply_profile

# The step of a difference is this share of t + 1, which leaves about five digits in phi''.
cdef double STEP = 1e-5
# An unknown that no row sees is held by this share of what holds the stiffest.
cdef double LEAST_HELD = 1e-12


cdef double[:, :, ::1] derivatives(tuple profile, const double[:, ::1] U, const double[:, ::1] Z,
                                   int count):
    """phi, phi' and perhaps phi'', all over phi(0), for each row and centre."""
    cdef Py_ssize_t i, j, b, n = Z.shape[1]
    cdef Py_ssize_t size = U.shape[0] * n
    # The arguments t; then t again, and t plus one or two steps; and a last 0.
    space = np.zeros((1, (count + 1) * size + 1))
    cdef double[:, ::1] memory = space
    cdef double *first = &memory[0, 0]
    cdef double *phi = first + size
    cdef double *t
    cdef const double *z
    cdef double u, over, unit
    with nogil:
        for i in range(U.shape[0]):
            t = first + i * n
            for b in range(U.shape[1]):
                u, z = U[i, b], &Z[b, 0]
                for j in range(n):
                    t[j] += (u - z[j]) * (u - z[j])
        for b in range(count):
            for j in range(size):
                phi[b * size + j] = first[j] + b * STEP * (first[j] + 1)
    apply_profile(profile, space[:, size:])
    with nogil:
        unit = 1 / phi[count * size]
        for j in range(size if count == 3 else 0):
            over = 1 / (STEP * (first[j] + 1))
            phi[2 * size + j] += phi[j] - 2 * phi[size + j]
            phi[2 * size + j] *= over * over * unit
        for j in range(size):
            phi[size + j] = (phi[size + j] - phi[j]) * unit / (STEP * (first[j] + 1))
            phi[j] *= unit
    return space[0, size:(count + 1) * size].reshape(count, U.shape[0], n)


def fill(float[:, :, :] J, tuple profile, const double[:, ::1] U, const double[:, ::1] Z,
         const double[:, ::1] W, const double[:, :] roots, const double[:, ::1] inputs,
         Py_ssize_t extra):
    """J[o, i] is the gradient of roots[i, o] f_o(u_i).

    If u_i is `inputs`[i] times a matrix, the extra unknowns are that matrix's entries. Otherwise
    they are the logarithms of length scales, one or r, that divide both u_i and the centres.
    """
    cdef Py_ssize_t i, j, b, o, r = Z.shape[0], n = Z.shape[1], k = W.shape[0]
    cdef Py_ssize_t size = (r + k) * n + extra + k
    cdef bint stretch = inputs is None
    if ((J.shape[0], J.shape[1], J.shape[2], J.strides[2]) != (k, U.shape[0], size, sizeof(float))
            or not (extra in (0, 1, r) if stretch else extra == inputs.shape[1] * r)):
        raise ValueError("J does not fit the rows and units")
    cdef const double[:, :, ::1] phi = derivatives(profile, U, Z, 2)
    cdef double[:, ::1] by_unit = np.ascontiguousarray(Z.T)
    cdef double[::1] scratch = np.empty(n + r)
    cdef double *pull = &scratch[0]
    cdef double *g = pull + n
    cdef const double *z
    cdef float *out
    cdef double u, s
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        for o in range(k):
            for i in range(U.shape[0]):
                s, out = roots[i, o], &J[o, i, 0]
                memset(out + r * n, 0, (size - r * n) * sizeof(float))
                out[size - k + o] = <float>s
                for j in range(n):
                    out[(r + o) * n + extra + j] = <float>(s * phi[0, i, j])
                    pull[j] = -2 * s * W[o, j] * phi[1, i, j]
                for b in range(r):
                    u, z, g[b] = U[i, b], &Z[b, 0], 0
                    for j in range(n):
                        out[b * n + j] = <float>(pull[j] * (u - z[j]))
                for j in range(n if extra else 0):
                    s, z = pull[j], &by_unit[j, 0]
                    if stretch:
                        for b in range(r):
                            g[b] += s * (z[b] - U[i, b]) * (z[b] - U[i, b])
                    else:
                        for b in range(r):
                            g[b] += s * (z[b] - U[i, b])
                out += r * n
                for b in range(r if extra and stretch else 0):
                    out[b % extra] += <float>g[b]
                for j in range(0 if stretch else inputs.shape[1]):
                    for b in range(r):
                        out[j * r + b] = <float>(inputs[i, j] * g[b])
        rk_restore_subnormals(mode)


def add_penalty(float[:, ::1] H, tuple profile, const double[:, ::1] Z, const double[:, ::1] W,
                double reg, Py_ssize_t extra):
    """Add reg times the RKHS inner products of f's derivatives to the lower triangle of H."""
    cdef const double[:, :, ::1] phi = derivatives(profile, np.ascontiguousarray(Z.T), Z, 3)
    cdef Py_ssize_t i, j, a, b, o, r = Z.shape[0], n = Z.shape[1], k = W.shape[0]
    cdef Py_ssize_t first = r * n + extra
    cdef double[::1] both = np.empty(n), bend = np.empty(n)
    cdef float *out
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        for i in range(n):
            both[:] = 0
            for o in range(k):
                for j in range(n):
                    both[j] += reg * W[o, i] * W[o, j]
                    H[first + o * n + i, first + o * n + j] += <float>(reg * phi[0, i, j])
                for b in range(r):
                    out = &H[first + o * n + i, b * n]
                    for j in range(n):
                        out[j] -= <float>(2 * reg * W[o, j] * phi[1, i, j] * (Z[b, i] - Z[b, j]))
            for a in range(r):
                for j in range(n):
                    bend[j] = 4 * both[j] * phi[2, i, j] * (Z[a, i] - Z[a, j])
                    H[a * n + i, a * n + j] -= <float>(2 * both[j] * phi[1, i, j])
                for b in range(a + 1):
                    out = &H[a * n + i, b * n]
                    for j in range(n):
                        out[j] -= <float>(bend[j] * (Z[b, i] - Z[b, j]))
        rk_restore_subnormals(mode)


cdef class Damped:
    """The matrix D (H + damping diag(held)) D, where D makes its diagonal 1.

    `held` is H's diagonal, plus the share `light` of its median for the centres, and times the
    share `weights` for those. A centre's feature is measured in its `scales`, and H in `size`^2.
    """

    cdef const float[:, ::1] H
    cdef double[::1] held, D
    cdef const double[::1] scales
    cdef double size
    cdef Py_ssize_t n

    def __init__(self, H, Py_ssize_t n, const double[::1] scales, Py_ssize_t extra, double size,
                 double light, double weights):
        cdef Py_ssize_t i, centers = n * scales.shape[0]
        cdef double most = 0
        held = H.diagonal().astype(np.float64)
        light *= np.partition(held[:centers], centers // 2)[centers // 2]
        self.H, self.held, self.D = H, held, np.empty(len(H))
        self.n, self.scales, self.size = n, scales, size
        for i in range(self.held.shape[0]):
            if i < centers:
                self.held[i] += light
            elif i >= centers + extra:
                self.held[i] *= weights
            most = max(most, self.held[i])
        for i in range(self.held.shape[0]):
            self.held[i] = max(self.held[i], LEAST_HELD * most or 1.0)

    def write(self, double damping, float[:, ::1] out):
        """Into the lower triangle of `out`."""
        cdef Py_ssize_t i, j
        cdef unsigned mode
        with nogil:
            mode = rk_flush_subnormals()
            for i in range(self.H.shape[0]):
                self.D[i] = 1 / sqrt(self.H[i, i] + damping * self.held[i])
                for j in range(i):
                    out[i, j] = <float>(self.H[i, j] * self.D[i] * self.D[j])
                out[i, i] = 1
            rk_restore_subnormals(mode)

    def solve(self, factor, const double[::1] gradient):
        """The step for a gradient in the centres, by unit, and the extra unknowns.

        `factor` is that of what was last written. The weights are eliminated.
        """
        cdef Py_ssize_t i, at, r = self.scales.shape[0], free = gradient.shape[0]
        side, result = np.zeros((1, self.H.shape[0]), np.float32), np.empty(free)
        cdef float[:, ::1] v = side
        cdef double[::1] unit = result
        cdef double most = 0
        for i in range(free):
            at = self.place(i)
            unit[i] = self.D[at] / self.size * (self.scales[i % r] if i < self.n * r else 1)
            most = max(most, fabs(gradient[i] * unit[i]))
        for i in range(free if most else 0):
            v[0, self.place(i)] = <float>(gradient[i] * unit[i] / most)
        factor.solve_rows(factor.solve_rows(side), transposed=True)
        for i in range(free):
            unit[i] *= most * v[0, self.place(i)]
        return result

    cdef inline Py_ssize_t place(self, Py_ssize_t i) noexcept:
        cdef Py_ssize_t r = self.scales.shape[0]
        return i % r * self.n + i // r if i < self.n * r else i
