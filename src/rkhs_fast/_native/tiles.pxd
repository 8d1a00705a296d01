from .core cimport rk_centers, rk_node, rk_profile, rk_table


cdef rk_profile as_profile(tuple profile) except *
cdef const rk_table *current_table() noexcept
cdef int allocated(int status) except -1


cdef class Formula:
    cdef rk_node *nodes
    cdef const rk_table *table
    cdef Py_ssize_t size, n, itemsize
    cdef list leaves  # keeps alive what the nodes point to

    cdef int prepare(self, Py_ssize_t size, Py_ssize_t n, Py_ssize_t itemsize) except -1


cdef class Centers(Formula):
    cdef rk_centers packed
