"""The Cython API as it is, with arrays for pointers and None for NULL. Calls return a status."""

cimport rkhs_fast.cython_api as rk

OK, BAD_SIZE, NULL_POINTER = rk.OK, rk.BAD_SIZE, rk.NULL_POINTER
BAD_VALUE, NO_MEMORY = rk.BAD_VALUE, rk.NO_MEMORY
VERSIONS = rk.API_VERSION, rk.api_version()


cdef double *at(array) except? NULL:
    if array is None:
        return NULL
    assert array.flags.c_contiguous and array.dtype == float
    return <double *><size_t>array.ctypes.data


def check(status):
    rk.check(status)


cdef class Centers:
    cdef rk.Centers *handle

    def pack(self, kernel, features, Z, n, d):
        cdef rk.Kernel *native = NULL if kernel is None else rk.kernel_new(kernel, features)
        rk.centers_free(self.handle)
        status = rk.centers_new(native, at(Z), n, d, &self.handle)
        rk.kernel_free(native)
        return status

    def gram(self, X, m, d, out, stride):
        return rk.gram(self.handle, at(X), m, d, at(out), stride)

    def matvec(self, X, m, d, W, n, k, out):
        return rk.matvec(self.handle, at(X), m, d, at(W), n, k, at(out))

    def __dealloc__(self):
        rk.centers_free(self.handle)


cdef class Objective:
    cdef rk.Objective *handle

    def __init__(self, X, y, kernel, reg, loss="square", sample_weight=None):
        self.handle = rk.objective_new(X, y, kernel, reg, loss, sample_weight)

    def evaluate(self, n, d, k, weights, centers, intercept, length_scale, value, out=None):
        cdef rk.Units units = rk.Units(
            n, d, k, at(weights), at(centers), at(intercept), at(length_scale))
        cdef rk.Gradients gradients
        cdef rk.Gradients *wanted = NULL if out is None else &gradients
        cdef double *result = at(value)
        cdef int status
        if out is not None:
            gradients = rk.Gradients(at(out[0]), at(out[1]), at(out[2]), at(out[3]))
        with nogil:
            status = rk.evaluate(self.handle, &units, result, wanted)
        return status

    def __dealloc__(self):
        rk.objective_free(self.handle)
