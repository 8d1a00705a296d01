cdef class Pointwise:
    cdef double term(self, double *f, double y, double *curvature) noexcept nogil
    cdef double row(self, double *f, const double *y, Py_ssize_t k,
                    double *curvature) noexcept nogil
