from .core cimport rk_centers, rk_table


cdef class Centers:
    cdef rk_centers packed
    cdef const rk_table *table
    cdef Py_ssize_t itemsize

    cdef int check(self, Py_ssize_t d, Py_ssize_t start, Py_ssize_t stop) except -1
