"""The vector core's entry points: Gram blocks, products, the fused pass and the dual solver."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDED, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free
from libc.string cimport memcpy

from . cimport core
from .pointwise cimport Pointwise

import os

import numpy as np

ALIGN = core.RK_ALIGN
KINDS = {
    "gaussian": core.RK_GAUSSIAN,
    "exponential": core.RK_EXPONENTIAL,
    "matern32": core.RK_MATERN32,
    "matern52": core.RK_MATERN52,
    "inverse_multiquadric": core.RK_INVERSE_MULTIQUADRIC,
    "laplacian_l1": core.RK_LAPLACIAN_L1,
    "polynomial": core.RK_POLYNOMIAL,
}

cdef core.rk_variant variants[core.RK_MAX_VARIANTS]
cdef int n_variants = core.rk_variants(variants)
cdef core.rk_variant *chosen = variants


def available():
    """The variants that this CPU can run, fastest first."""
    return [variants[i].name.decode() for i in range(n_variants)]


def selected():
    return chosen.name.decode()


def select(name):
    """Use the named variant for all centres packed from now on."""
    global chosen
    if name not in available():
        raise ValueError(f"RKHS_FAST_SIMD is {name!r}, but this CPU runs only {available()}")
    chosen = variants + <int>available().index(name)


select(os.environ.get("RKHS_FAST_SIMD") or available()[0])


cdef class Matrix:
    """A borrowed 2-D buffer. Typed memoryviews cost more to take than a small call does."""

    cdef Py_buffer view
    cdef Py_ssize_t rows, columns

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Matrix borrow(array, Py_ssize_t itemsize, int flags=PyBUF_C_CONTIGUOUS):
    cdef Matrix matrix = Matrix.__new__(Matrix)
    PyObject_GetBuffer(array, &matrix.view, flags)
    if matrix.view.ndim != 2 or matrix.view.itemsize != itemsize:
        raise ValueError(f"expected a matrix of {itemsize}-byte floats")
    matrix.rows, matrix.columns = matrix.view.shape[0], matrix.view.shape[1]
    return matrix


cdef int expect(Matrix matrix, Py_ssize_t rows, Py_ssize_t columns) except -1:
    if matrix.rows != rows or matrix.columns != columns:
        raise ValueError(f"expected a {rows} x {columns} matrix")
    return 0


cdef int allocated(int status) except -1:
    if status:
        raise MemoryError("no memory for the vector core's scratch space")
    return 0


cdef core.rk_profile as_profile(tuple profile) except *:
    return core.rk_profile(KINDS[profile[0]], profile[1], profile[2])


def apply_profile(tuple profile, t):
    """Replace each argument in the matrix t by the profile's value."""
    cdef core.rk_profile shape = as_profile(profile)
    cdef Matrix values = borrow(t, t.itemsize)
    cdef const core.rk_table *table = chosen.f32 if t.itemsize == 4 else chosen.f64
    with nogil:
        table.apply(&shape, values.view.buf, values.rows * values.columns)


def pair_steps(const double[:, ::1] K, double[:, ::1] state, double tolerance, Py_ssize_t most):
    """Run the dual solver. The rows of `state` are weights, residuals, low, high and epsilon."""
    cdef Py_ssize_t q = K.shape[0], steps
    if not q or q % 8 or (K.shape[1], state.shape[0], state.shape[1]) != (q, 5, q):
        raise ValueError("expected a square K, of a multiple of 8 rows, and 5 rows of state")
    cdef core.rk_dual dual = core.rk_dual(
        q, &K[0, 0], &state[1, 0], &state[2, 0], &state[3, 0], &state[4, 0], &state[0, 0])
    with nogil:
        steps = chosen.f64.pair_steps(&dual, tolerance, most)
    allocated(steps < 0)
    return steps


cdef struct LossSum:
    void *loss
    Py_ssize_t k
    const double *y  # `y_stride` apart
    Py_ssize_t y_stride
    const double *p  # NULL for equal weights
    double unit
    const double *intercept
    double *d_intercept
    double *scratch
    double value


cdef void loss_slopes(void *context, ptrdiff_t first, ptrdiff_t count, double *f) noexcept nogil:
    cdef LossSum *state = <LossSum *>context
    cdef Py_ssize_t i, o, k = state.k
    cdef double weight, value = 0
    for i in range(first, first + count):
        weight = state.unit * state.p[i] if state.p else state.unit
        for o in range(k):
            f[o] += state.intercept[o]
        if weight != 0:
            value += weight * (<Pointwise>state.loss).row(
                f, state.y + i * state.y_stride, k, state.scratch)
        for o in range(k):
            f[o] = f[o] * weight if weight != 0 else 0
            state.d_intercept[o] += f[o]
        f += k
    state.value += value


cdef struct Exchange:
    Py_ssize_t k
    const double *slopes
    double *predictions


cdef void exchange(void *context, ptrdiff_t first, ptrdiff_t count, double *f) noexcept nogil:
    cdef Exchange *state = <Exchange *>context
    cdef size_t size = count * state.k * sizeof(double)
    memcpy(state.predictions + first * state.k, f, size)
    memcpy(f, state.slopes + first * state.k, size)


cdef class Centers:
    """Centres Z packed for the tiles. Each method works on the columns Z[start:stop]."""

    def __init__(self, tuple profile, const double[::1] scale, Z, anchors):
        self.itemsize = Z.itemsize
        self.table = chosen.f32 if self.itemsize == 4 else chosen.f64
        cdef Matrix points = borrow(Z, self.itemsize), origin = borrow(anchors, self.itemsize)
        cdef int status
        expect(origin, origin.rows, points.columns)
        expect(points, points.rows, scale.shape[0])
        self.packed.profile = as_profile(profile)
        self.packed.n, self.packed.d = points.rows, points.columns
        with nogil:
            status = self.table.pack(
                &self.packed, &scale[0], points.view.buf, origin.view.buf, origin.rows)
        allocated(status)

    def __dealloc__(self):
        free(self.packed.memory)

    cdef int check(self, Py_ssize_t d, Py_ssize_t start, Py_ssize_t stop) except -1:
        if d != self.packed.d or start % core.RK_ALIGN or not 0 <= start <= stop <= self.packed.n:
            raise ValueError("the rows or the range do not fit the centres")
        return 0

    def gram(self, X, out, Py_ssize_t start, Py_ssize_t stop):
        """out = K(X, Z). Each row of `out` is contiguous."""
        cdef Matrix x = borrow(X, self.itemsize), to = borrow(out, self.itemsize, PyBUF_STRIDED)
        cdef int status
        self.check(x.columns, start, stop)
        expect(to, x.rows, stop - start)
        if to.rows and to.columns > 1 and to.view.strides[1] != self.itemsize:
            raise ValueError("the rows of out are not contiguous")
        with nogil:
            status = self.table.gram(&self.packed, start, stop, x.view.buf, x.rows,
                                     to.view.buf, to.view.strides[0] // self.itemsize)
        allocated(status)

    def product(self, X, W, out, Py_ssize_t start, Py_ssize_t stop):
        """out = K(X, Z) W"""
        cdef Matrix x = borrow(X, self.itemsize), w = borrow(W, self.itemsize)
        cdef Matrix to = borrow(out, self.itemsize)
        cdef int status
        self.check(x.columns, start, stop)
        expect(w, stop - start, w.columns)
        expect(to, x.rows, w.columns)
        with nogil:
            status = self.table.product(&self.packed, start, stop, x.view.buf, x.rows,
                                        w.view.buf, w.columns, to.view.buf)
        allocated(status)

    def both_ways(self, X, W, T, Py_ssize_t start, Py_ssize_t stop):
        """K(X, Z) W and K(X, Z)' T, from one evaluation of K in float64."""
        cdef Matrix x = borrow(X, 8), w = borrow(W, self.itemsize), t = borrow(T, 8)
        self.check(x.columns, start, stop)
        expect(borrow(W, 8), stop - start, t.columns)
        expect(t, x.rows, t.columns)
        ahead, back = np.empty_like(T), np.empty_like(W)
        cdef core.rk_gradients out = core.rk_gradients(address(back), NULL, NULL)
        cdef Exchange state = Exchange(t.columns, <double *>t.view.buf, address(ahead))
        cdef int status
        with nogil:
            status = self.table.fused(&self.packed, start, stop, <double *>x.view.buf, x.rows,
                                      <double *>w.view.buf, t.columns, exchange, &state, &out)
        allocated(status)
        return ahead, back

    def fused(self, X, y, const double[::1] p, double unit, W, const double[::1] intercept,
              Pointwise loss not None, wrt, Py_ssize_t start, Py_ssize_t stop):
        """sum_i unit p_i V(f_i + intercept, y_i), and its gradients.

        Returns the value and the gradients in the intercept, weights, centres and log length
        scale; the last three are None unless named in `wrt`. y = None is 0, and p = None is 1.
        """
        cdef Matrix x = borrow(X, 8), w = borrow(W, 8)
        cdef Py_ssize_t n = stop - start, k = intercept.shape[0]
        self.check(x.columns, start, stop)
        expect(w, n, k)
        if self.itemsize != 8 or (p is not None and p.shape[0] != x.rows):
            raise ValueError("the fused pass needs float64 centres and one weight per row")
        cdef Matrix targets = borrow(np.zeros((1, k)) if y is None else y, 8)
        expect(targets, 1 if y is None else x.rows, k)

        small = np.zeros((2, k))
        d_weights = np.empty((n, k)) if "weights" in wrt else None
        d_centers = np.empty((n, x.columns)) if "centers" in wrt else None
        d_log_scale = np.empty(x.columns) if "parameters" in wrt else None
        cdef core.rk_gradients out = core.rk_gradients(
            address(d_weights), address(d_centers), address(d_log_scale))
        cdef LossSum state = LossSum(
            <void *>loss, k, <double *>targets.view.buf, 0 if y is None else k,
            NULL, unit, &intercept[0], address(small), address(small) + k, 0)
        if p is not None:
            state.p = &p[0]
        cdef int status
        with nogil:
            status = self.table.fused(&self.packed, start, stop, <double *>x.view.buf, x.rows,
                                      <double *>w.view.buf, k, loss_slopes, &state, &out)
        allocated(status)
        return state.value, small[0], d_weights, d_centers, d_log_scale


cdef double *address(array) except? NULL:
    """Where a contiguous array that the caller keeps alive starts; NULL for None."""
    cdef Py_buffer view
    cdef double *start
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    start = <double *>view.buf
    PyBuffer_Release(&view)
    return start
