"""The vector core for other Cython extensions. cython_api.pxd declares the functions."""

from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.math cimport isfinite
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ._native cimport core, tiles
from ._native.pointwise cimport Pointwise

from importlib.resources import files

import numpy as np

from . import losses
from ._data.validation import as_source, check_labels
from ._runtime import arrays, scalars
from .kernels._base import as_kernel


def get_include():
    """The folder to put on Cython's include path, for ``cimport rkhs_fast.cython_api``.

    Returns
    -------
    str
        The path of the folder that holds the ``rkhs_fast`` package.

    Examples
    --------
    >>> import pathlib
    >>> pathlib.Path(get_include(), "rkhs_fast", "cython_api.pxd").is_file()
    True
    """
    return str((files("rkhs_fast") / "cython_api.pxd").parents[1])


cdef int api_version() noexcept nogil:
    return API_VERSION


cdef int check(int status) except -1:
    if status == OK:
        return 0
    if status == NO_MEMORY:
        raise MemoryError("no memory for the vector core's scratch space")
    raise ValueError({
        BAD_SIZE: "a size is negative, too large, or does not match the handle",
        NULL_POINTER: "a handle or an array is NULL",
        BAD_VALUE: "an array holds NaN or infinity, or a length scale is not positive",
    }.get(status, f"{status} is not a status"))


cdef int check_output(const double *values, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    # The core pads each side to a panel and keeps several copies: its sizes must not overflow.
    cdef Py_ssize_t most = PY_SSIZE_T_MAX >> 16
    if not (0 <= rows <= most and 0 <= columns <= most // max(rows, 1)):
        return BAD_SIZE
    return NULL_POINTER if values == NULL and rows * columns else OK


cdef int check_input(const double *values, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef int status = check_output(values, rows, columns)
    cdef Py_ssize_t i
    if status:
        return status
    for i in range(rows * columns):
        if not isfinite(values[i]):
            return BAD_VALUE
    return OK


cdef inline int allocated(int failed) noexcept nogil:
    return NO_MEMORY if failed else OK


cdef void *zeroed(size_t size) except NULL:
    cdef void *memory = calloc(1, size)
    if memory == NULL:
        raise MemoryError("no memory for a handle")
    return memory


cdef struct Kernel:
    const core.rk_table *table
    core.rk_profile profile
    Py_ssize_t d
    double *scale  # in the same allocation


cdef Kernel *kernel_new(object kernel, Py_ssize_t d) except NULL:
    profile = as_kernel(kernel)._only_profile("the Cython API")
    nothing = kernel._points(np.empty((0, scalars.as_count(d, "d"))), "X")
    cdef const double[::1] scale = kernel._lengths(d)
    # Centres packed by the library tell which instruction set it has chosen.
    cdef tiles.Centers sample = tiles.Centers(profile, (1.0,), nothing)
    cdef Kernel *handle = <Kernel *>zeroed(sizeof(Kernel) + d * sizeof(double))
    handle.table, handle.profile = sample.table, sample.packed.profile
    handle.d, handle.scale = d, <double *>(handle + 1)
    memcpy(handle.scale, &scale[0], d * sizeof(double))
    return handle


cdef void kernel_free(Kernel *kernel) noexcept nogil:
    free(kernel)


cdef struct Centers:
    const core.rk_table *table
    core.rk_centers packed


cdef int pack(const Kernel *kernel, const double *scale, const double *Z, Py_ssize_t n,
              Centers *centers) noexcept nogil:
    centers.table, centers.packed.profile = kernel.table, kernel.profile
    centers.packed.n, centers.packed.d = n, kernel.d
    return allocated(kernel.table.pack(&centers.packed, scale, Z))


cdef int centers_new(const Kernel *kernel, const double *Z, Py_ssize_t n, Py_ssize_t d,
                     Centers **out) noexcept nogil:
    if out == NULL:
        return NULL_POINTER
    out[0] = NULL
    if kernel == NULL:
        return NULL_POINTER
    cdef int status = BAD_SIZE if d != kernel.d else check_input(Z, n, d)
    if status:
        return status
    cdef Centers *centers = <Centers *>calloc(1, sizeof(Centers))
    if centers == NULL or pack(kernel, kernel.scale, Z, n, centers):
        centers_free(centers)
        return NO_MEMORY
    out[0] = centers
    return OK


cdef void centers_free(Centers *centers) noexcept nogil:
    if centers != NULL:
        free(centers.packed.memory)
        free(centers)


cdef int gram(const Centers *centers, const double *X, Py_ssize_t m, Py_ssize_t d,
              double *out, Py_ssize_t stride) noexcept nogil:
    if centers == NULL:
        return NULL_POINTER
    cdef Py_ssize_t n = centers.packed.n
    if d != centers.packed.d or stride < n:
        return BAD_SIZE
    return (check_output(out, m, stride) or check_input(X, m, d)
            or allocated(centers.table.gram(&centers.packed, 0, n, X, m, out, stride)))


cdef int matvec(const Centers *centers, const double *X, Py_ssize_t m, Py_ssize_t d,
                const double *W, Py_ssize_t n, Py_ssize_t k, double *out) noexcept nogil:
    if centers == NULL:
        return NULL_POINTER
    if d != centers.packed.d or n != centers.packed.n or k < 1:
        return BAD_SIZE
    return (check_output(out, m, k) or check_input(W, n, k) or check_input(X, m, d)
            or allocated(centers.table.product(&centers.packed, 0, n, X, m, W, k, out)))


cdef struct Objective:
    Kernel *kernel
    PyObject *owner  # of the loss and the arrays
    PyObject *loss
    Py_ssize_t m, k
    const double *X
    const double *y
    const double *p
    double reg


cdef Objective *objective_new(object X, object y, object kernel, object reg, object loss,
                              object sample_weight) except NULL:
    cdef double penalty = scalars.as_number(reg, "reg", at_least=0)
    loss = losses._as_loss(loss)
    if not isinstance(loss._pointwise(), Pointwise):
        raise TypeError("the Cython API needs a built-in loss, because a CustomLoss needs the GIL")
    source, outputs = as_source(X, y, kernel, sample_weight)
    rows = source.in_memory("the Cython API")
    kernel._require_gradient("the Cython API's objective", rows.X)
    check_labels(rows, loss, outputs, fitting=False)
    cdef Pointwise pointwise = loss._pointwise()
    cdef const double[:, ::1] points = arrays.clean(rows.X), targets = arrays.clean(rows.y)
    cdef const double[::1] p = rows.p
    owner = pointwise, points, targets, p
    cdef Objective *handle = <Objective *>zeroed(sizeof(Objective))
    try:
        handle[0] = Objective(
            kernel_new(kernel, points.shape[1]), <PyObject *>owner, <PyObject *>pointwise,
            points.shape[0], targets.shape[1], &points[0, 0], &targets[0, 0], &p[0], penalty)
    except BaseException:
        free(handle)
        raise
    Py_INCREF(owner)
    return handle


cdef void objective_free(Objective *objective) noexcept nogil:
    if objective != NULL:
        with gil:
            Py_XDECREF(objective.owner)
        kernel_free(objective.kernel)
        free(objective)


cdef struct Evaluation:
    const Objective *objective
    const Units *units
    double value
    double *d_intercept
    double *curvature  # written by the loss, and not used


cdef void loss_slopes(void *context, ptrdiff_t first, ptrdiff_t count, double *f) noexcept nogil:
    """Add p_i V(f_i + b, y_i) to the value, and replace f_i by that term's slope."""
    cdef Evaluation *state = <Evaluation *>context
    cdef const Objective *objective = state.objective
    cdef const double *intercept = state.units.intercept
    cdef Py_ssize_t i, o, k = objective.k
    cdef double p, value = 0
    for i in range(first, first + count):
        p = objective.p[i]
        for o in range(k if intercept else 0):
            f[o] += intercept[o]
        if p != 0:
            value += p * (<Pointwise>objective.loss).row(f, objective.y + i * k, k, state.curvature)
        for o in range(k):
            f[o] = p * f[o] if p != 0 else 0
            state.d_intercept[o] += f[o]
        f += k
    state.value += value


cdef void penalty_slopes(void *context, ptrdiff_t first, ptrdiff_t count, double *f) noexcept nogil:
    """With the centres as rows, |f|^2 = sum_j w_j f(c_j), whose slopes are the weights."""
    cdef Evaluation *state = <Evaluation *>context
    cdef const double *weights = state.units.weights + first * state.units.k
    cdef double slope, value = 0
    cdef Py_ssize_t i
    for i in range(count * state.units.k):
        slope = state.objective.reg * weights[i]
        value += slope * f[i]
        f[i] = slope
    state.value += value


cdef void add(double *total, double factor, const double *term, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count if total else 0):
        total[i] += factor * term[i]


cdef int add_penalty(Evaluation *state, const Centers *centers,
                     const core.rk_gradients *total) noexcept nogil:
    cdef const Units *units = state.units
    cdef Py_ssize_t n = units.n, d = units.d, k = units.k
    cdef double *memory = <double *>calloc(n * k + n * d + d, sizeof(double))
    if memory == NULL:
        return NO_MEMORY
    cdef core.rk_gradients half = core.rk_gradients(NULL, NULL, NULL)
    if total.d_weights:
        half.d_weights = memory
    if total.d_centers:
        half.d_centers = memory + n * k
    if total.d_log_scale:
        half.d_log_scale = memory + n * k + n * d
    cdef int status = allocated(centers.table.fused(
        &centers.packed, 0, n, units.centers, n, units.weights, k, penalty_slopes, state, &half))
    # The pass moves one side of K, and by symmetry that is half of each gradient. The length
    # scale moves both sides already.
    add(total.d_weights, 2, half.d_weights, n * k)
    add(total.d_centers, 2, half.d_centers, n * d)
    add(total.d_log_scale, 1, half.d_log_scale, d)
    free(memory)
    return status


cdef int check_units(const Objective *objective, const Units *units) noexcept nogil:
    cdef Py_ssize_t j
    if units.d != objective.kernel.d or units.k != objective.k:
        return BAD_SIZE
    for j in range(units.d if units.length_scale else 0):
        if not (units.length_scale[j] >= 1e-300 and isfinite(units.length_scale[j])):
            return BAD_VALUE
    return (check_input(units.weights, units.n, units.k)
            or check_input(units.centers, units.n, units.d)
            or check_input(units.intercept, units.intercept != NULL, units.k))


cdef int evaluate(const Objective *objective, const Units *units, double *value,
                  const Gradients *gradients) noexcept nogil:
    if objective == NULL or units == NULL or value == NULL:
        return NULL_POINTER
    cdef int status = check_units(objective, units)
    if status:
        return status
    cdef Py_ssize_t j, k = units.k
    cdef const double *scale = units.length_scale if units.length_scale else objective.kernel.scale
    cdef Gradients out = Gradients(NULL, NULL, NULL, NULL)
    if gradients:
        out = gradients[0]
    cdef core.rk_gradients total = core.rk_gradients(out.weights, out.centers, out.length_scale)
    cdef double *small = <double *>calloc(2 * k, sizeof(double))
    if small == NULL:
        return NO_MEMORY
    cdef Evaluation state = Evaluation(objective, units, 0, small, small + k)
    cdef Centers centers
    status = pack(objective.kernel, scale, units.centers, units.n, &centers) or allocated(
        centers.table.fused(&centers.packed, 0, units.n, objective.X, objective.m, units.weights,
                            k, loss_slopes, &state, &total))
    if status == OK and objective.reg != 0:
        status = add_penalty(&state, &centers, &total)
    if status == OK:
        value[0] = state.value
        for j in range(k if out.intercept else 0):
            out.intercept[j] = state.d_intercept[j]
        for j in range(units.d if out.length_scale else 0):
            out.length_scale[j] /= scale[j]  # the core differentiates in its logarithm
    free(centers.packed.memory)
    free(small)
    return status
