"""The derivatives of f = sum_j w_j phi(|u - z_j|^2) in its centres and weights, in float32.

They only shape a step, whose gradient is exact, so phi's slopes are finite differences. Columns
come in the order: centres by feature, `extra` ones for the caller, weights by output, intercepts.
Z and W are held transposed.
"""

from .core cimport rk_flush_subnormals, rk_restore_subnormals

import numpy as np

# The step of a difference is this share of t + 1, which leaves about five digits in phi''.
cdef double STEP = 1e-5


def arguments(const double[:, ::1] U, const double[:, ::1] Z, int count):
    """t for each row and centre, and then t plus one, two, ... steps: `count` matrices in all."""
    cdef Py_ssize_t i, j, b, n = Z.shape[1]
    result = np.zeros((count, U.shape[0], n))
    cdef double[:, :, ::1] T = result
    cdef double *t
    cdef const double *z
    cdef double u
    with nogil:
        for i in range(U.shape[0]):
            t = &T[0, i, 0]
            for b in range(U.shape[1]):
                u, z = U[i, b], &Z[b, 0]
                for j in range(n):
                    t[j] += (u - z[j]) * (u - z[j])
            for b in range(1, count):
                for j in range(n):
                    T[b, i, j] = t[j] + b * STEP * (t[j] + 1)
    return result


def differences(double[:, :, ::1] phi, const double[:, ::1] t, double height):
    """Turn phi at the `arguments` into phi, phi' and perhaps phi'', all over `height`."""
    cdef Py_ssize_t i, j
    cdef double over, unit = 1 / height
    with nogil:
        for i in range(t.shape[0]):
            for j in range(t.shape[1] if phi.shape[0] == 3 else 0):
                over = 1 / (STEP * (t[i, j] + 1))
                phi[2, i, j] = (phi[2, i, j] - 2 * phi[1, i, j] + phi[0, i, j]) * over * over * unit
            for j in range(t.shape[1]):
                phi[1, i, j] = (phi[1, i, j] - phi[0, i, j]) * unit / (STEP * (t[i, j] + 1))
                phi[0, i, j] *= unit


def fill(float[:, ::1] J, const double[:, :, ::1] phi, const double[:, ::1] U,
         const double[:, ::1] Z, const double[:, ::1] W, const double[:, ::1] S, Py_ssize_t extra,
         bint stretch):
    """Row i of J is the gradient of S_i . f(u_i).

    Returns the gradient of the same in u_i; or with `stretch`, in the logarithms of length scales
    that divide both u_i and the centres.
    """
    cdef Py_ssize_t i, j, b, o, r = Z.shape[0], n = Z.shape[1], k = W.shape[0]
    if (J.shape[0], J.shape[1]) != (U.shape[0], (r + k) * n + extra + k):
        raise ValueError("J does not fit the rows and units")
    result = np.zeros((U.shape[0], r))
    cdef double[:, ::1] G = result, by_unit = np.ascontiguousarray(Z.T)
    cdef double[::1] pulls = np.empty(n)
    cdef double *pull = &pulls[0]
    cdef double *g
    cdef const double *z
    cdef float *out
    cdef double u, s
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        for i in range(U.shape[0]):
            pulls[:] = 0
            for o in range(k):
                s, z, out = S[i, o], &phi[0, i, 0], &J[i, (r + o) * n + extra]
                for j in range(n):
                    out[j] = <float>(s * z[j])
                J[i, (r + k) * n + extra + o] = <float>s
                s, z = -2 * s, &phi[1, i, 0]
                for j in range(n):
                    pull[j] += s * W[o, j] * z[j]
            for b in range(r):
                u, z, out = U[i, b], &Z[b, 0], &J[i, b * n]
                for j in range(n):
                    out[j] = <float>(pull[j] * (u - z[j]))
            g = &G[i, 0]
            for j in range(n if extra else 0):
                s, z = pull[j], &by_unit[j, 0]
                if stretch:
                    for b in range(r):
                        g[b] += s * (z[b] - U[i, b]) * (z[b] - U[i, b])
                else:
                    for b in range(r):
                        g[b] += s * (z[b] - U[i, b])
        rk_restore_subnormals(mode)
    return result


def add_penalty(float[:, ::1] H, const double[:, :, ::1] phi, const double[:, ::1] Z,
                const double[:, ::1] W, double reg, Py_ssize_t extra):
    """Add reg times the RKHS inner products of f's derivatives to the lower triangle of H."""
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


def damped(const float[:, ::1] H, const double[::1] added, float[:, ::1] out):
    """out = D (H + diag(added)) D in its lower triangle, with a unit diagonal. Returns D."""
    cdef Py_ssize_t i, j
    result = np.empty(H.shape[0], np.float32)
    cdef float[::1] D = result
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        for i in range(H.shape[0]):
            D[i] = <float>((H[i, i] + added[i]) ** -0.5)
            for j in range(i):
                out[i, j] = H[i, j] * D[i] * D[j]
            out[i, i] = 1
        rk_restore_subnormals(mode)
    return result
