# The interface for other extensions: `cimport rkhs_fast.cython_api as rk`.
#
# Arrays are contiguous, row-major and float64, and an output must not overlap an input. A nogil
# function is serial, returns a status, and may share its handles with calls in other threads.
# A later version only adds to this file.

cdef enum:
    API_VERSION = 1

cdef enum:
    OK = 0
    BAD_SIZE = 1  # negative, too large for any memory, or at odds with the handle
    NULL_POINTER = 2  # where a handle, or an array with entries, is needed
    BAD_VALUE = 3  # NaN, infinity, or a length scale that is not positive
    NO_MEMORY = 4

# Opaque handles. Each outlives what it was made from; freeing NULL does nothing.
cdef struct Kernel
cdef struct Centers
cdef struct Objective

# Not for use. Cython declares no opaque struct in C, where one first named among a function's
# parameters is local to that function. Naming them here gives them file scope.
cdef struct _Handles:
    Kernel *kernel
    Centers *centers
    Objective *objective

# f(x) = sum_j weights[j] K(x, centers[j]) + intercept, with n units, d features and k outputs.
cdef struct Units:
    Py_ssize_t n, d, k
    const double *weights  # n x k
    const double *centers  # n x d
    const double *intercept  # k, or NULL for none
    const double *length_scale  # d, or NULL for the kernel's own

# Where the gradient goes, in the shapes of Units. A NULL member is not computed.
cdef struct Gradients:
    double *weights
    double *centers
    double *intercept
    double *length_scale

# The API_VERSION of the installed library.
cdef int api_version() noexcept nogil

# Raises ValueError or MemoryError unless the status is OK.
cdef int check(int status) except -1

# A built-in kernel, for points with d features.
cdef Kernel *kernel_new(object kernel, Py_ssize_t d) except NULL
cdef void kernel_free(Kernel *kernel) noexcept nogil

# A packed copy of Z (n x d). On failure, out[0] is NULL.
cdef int centers_new(const Kernel *kernel, const double *Z, Py_ssize_t n, Py_ssize_t d,
                     Centers **out) noexcept nogil
cdef void centers_free(Centers *centers) noexcept nogil

# out = K(X, Z) for X (m x d). The rows of out start `stride` >= n entries apart.
cdef int gram(const Centers *centers, const double *X, Py_ssize_t m, Py_ssize_t d,
              double *out, Py_ssize_t stride) noexcept nogil

# out (m x k) = K(X, Z) W for X (m x d) and W (n x k). K is never stored.
cdef int matvec(const Centers *centers, const double *X, Py_ssize_t m, Py_ssize_t d,
                const double *W, Py_ssize_t n, Py_ssize_t k, double *out) noexcept nogil

# The arguments of UnitObjective. The handle may refer to the arrays: do not change them.
cdef Objective *objective_new(object X, object y, object kernel, object reg, object loss,
                              object sample_weight) except NULL
cdef void objective_free(Objective *objective) noexcept nogil

# value[0] = E(f), penalty included. `gradients` may be NULL.
cdef int evaluate(const Objective *objective, const Units *units, double *value,
                  const Gradients *gradients) noexcept nogil
