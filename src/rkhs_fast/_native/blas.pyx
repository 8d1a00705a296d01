"""The one door to BLAS and LAPACK: scipy's, on NumPy views, without copies or the GIL.

Matrices are float32 or float64 views with one contiguous axis. Those written to have contiguous
rows, which Fortran sees transposed: our lower triangle is its upper one.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from cython cimport floating
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from .core cimport rk_flush_subnormals, rk_restore_subnormals

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from .tiles import add_squares

# scipy builds differ in the width of their integers. The routines are therefore looked up at
# import, and take this union, which reads the same at both widths on little-endian machines.
ctypedef union integer:
    int64_t wide
    int32_t narrow


cdef inline integer count(Py_ssize_t value) noexcept nogil:
    cdef integer result
    result.wide = 0
    result.narrow = <int32_t>value
    return result


ctypedef const void *arg
ctypedef void (*takes5)(arg, arg, arg, arg, arg) noexcept nogil
ctypedef void (*takes6)(arg, arg, arg, arg, arg, arg) noexcept nogil
ctypedef void (*takes8)(arg, arg, arg, arg, arg, arg, arg, arg) noexcept nogil
ctypedef void (*takes10)(arg, arg, arg, arg, arg, arg, arg, arg, arg, arg) noexcept nogil
ctypedef void (*takes11)(arg, arg, arg, arg, arg, arg, arg, arg, arg, arg, arg) noexcept nogil
ctypedef void (*takes13)(
    arg, arg, arg, arg, arg, arg, arg, arg, arg, arg, arg, arg, arg) noexcept nogil

cdef struct Routines:
    takes13 gemm
    takes11 gemv
    takes10 syrk
    takes11 trsm
    takes8 trsv
    takes11 trmm
    takes5 potrf
    takes6 trtri
    takes5 lauum
    takes11 syevd


cdef void *routine(module, name) except NULL:
    capsule = module.__pyx_capi__[name]
    return PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef Routines look_up(prefix) except *:
    return Routines(
        <takes13>routine(cython_blas, prefix + "gemm"),
        <takes11>routine(cython_blas, prefix + "gemv"),
        <takes10>routine(cython_blas, prefix + "syrk"),
        <takes11>routine(cython_blas, prefix + "trsm"),
        <takes8>routine(cython_blas, prefix + "trsv"),
        <takes11>routine(cython_blas, prefix + "trmm"),
        <takes5>routine(cython_lapack, prefix + "potrf"),
        <takes6>routine(cython_lapack, prefix + "trtri"),
        <takes5>routine(cython_lapack, prefix + "lauum"),
        <takes11>routine(cython_lapack, prefix + "syevd"),
    )


cdef Routines singles = look_up("s"), doubles = look_up("d")

cdef struct View:
    char *data
    Py_ssize_t rows, columns, lead, itemsize
    bint transposed  # whether it is the columns that are contiguous


cdef View view_of(const floating[:, :] A, bint written) except *:
    cdef View view = View(
        <char *>&A[0, 0], A.shape[0], A.shape[1], 0, sizeof(floating), False)
    cdef Py_ssize_t down = A.strides[0] // view.itemsize, across = A.strides[1] // view.itemsize
    if view.rows == 0 or view.columns == 0:
        view.lead = max(view.columns, 1)
    elif (across == 1 or view.columns == 1) and (down >= view.columns or view.rows == 1):
        view.lead = down if view.rows > 1 else view.columns
    elif not written and (down == 1 or view.rows == 1) and across >= view.rows:
        view.lead, view.transposed = across, True
    else:
        raise ValueError("BLAS cannot take a matrix with these strides")
    return view


cdef View view(A, like, bint written=False) except *:
    if A.dtype != like.dtype:
        raise ValueError(f"BLAS cannot mix {A.dtype} and {like.dtype}")
    if A.itemsize == 4:
        return view_of[float](A, written)
    return view_of[double](A, written)


cdef inline View part(View A, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t column,
                      Py_ssize_t columns) noexcept nogil:
    A.data += A.itemsize * (column * A.lead + row if A.transposed else row * A.lead + column)
    A.rows, A.columns = rows, columns
    return A


cdef inline View flip(View A) noexcept nogil:
    return View(A.data, A.columns, A.rows, A.lead, A.itemsize, not A.transposed)


cdef inline Routines *routines(View A) noexcept nogil:
    return &singles if A.itemsize == 4 else &doubles


cdef inline const char *flag(bint transposed) noexcept nogil:
    return "T" if transposed else "N"


ctypedef union scalar:
    float single
    double wide


cdef inline scalar number(double value, View like) noexcept nogil:
    cdef scalar result
    result.wide = value
    if like.itemsize == 4:
        result.single = <float>value
    return result


cdef void multiply(View A, View B, View C, double alpha, double beta) noexcept nogil:
    cdef integer m = count(C.rows), n = count(C.columns), k = count(A.columns)
    cdef integer lda = count(A.lead), ldb = count(B.lead), ldc = count(C.lead), step
    cdef scalar a = number(alpha, C), b = number(beta, C)
    if C.columns == 1 and A.columns:
        step = count(1 if B.transposed else B.lead)
        routines(C).gemv(flag(not A.transposed), &m if A.transposed else &k,
                         &k if A.transposed else &m, &a, A.data, &lda, B.data, &step,
                         &b, C.data, &ldc)
    else:
        routines(C).gemm(flag(B.transposed), flag(A.transposed), &n, &m, &k, &a, B.data, &ldb,
                         A.data, &lda, &b, C.data, &ldc)


def gemm(A, B, C, double alpha=1, double beta=0):
    """C = alpha A B + beta C"""
    cdef View a = view(A, C), b = view(B, C), c = view(C, C, True)
    cdef unsigned mode
    if a.rows != c.rows or a.columns != b.rows or b.columns != c.columns:
        raise ValueError(f"cannot multiply {A.shape} by {B.shape} into {C.shape}")
    with nogil:
        mode = rk_flush_subnormals()
        multiply(a, b, c, alpha, beta)
        rk_restore_subnormals(mode)


def syrk(A, C, double alpha=1):
    """Add alpha A A' to the lower triangle of C."""
    cdef View a = view(A, C), c = view(C, C, True)
    cdef integer n = count(c.rows), k = count(a.columns), lda = count(a.lead), ldc = count(c.lead)
    cdef scalar factor = number(alpha, c), one = number(1, c)
    cdef unsigned mode
    if not a.rows == c.rows == c.columns:
        raise ValueError(f"cannot square {A.shape} into {C.shape}")
    with nogil:
        mode = rk_flush_subnormals()
        routines(c).syrk(b"U", flag(not a.transposed), &n, &k, &factor, a.data, &lda,
                         &one, c.data, &ldc)
        rk_restore_subnormals(mode)


cdef void substitute(View L, View B, bint transposed) noexcept nogil:
    """Halving puts most of the work in gemm, which runs twice as fast as trsm."""
    cdef Py_ssize_t half = L.rows // 32 * 16, rest = L.rows - half
    cdef integer n = count(L.rows), m = count(B.rows), ldl = count(L.lead), ldb = count(B.lead)
    cdef integer step = count(1)
    cdef scalar one = number(1, B)
    cdef View left, right, below
    if B.rows == 1:
        routines(B).trsv(b"U", flag(not transposed), b"N", &n, L.data, &ldl, B.data, &step)
    elif L.rows <= 48:
        routines(B).trsm(b"L", b"U", flag(not transposed), b"N", &n, &m, &one, L.data, &ldl,
                         B.data, &ldb)
    else:
        left, right = part(B, 0, B.rows, 0, half), part(B, 0, B.rows, half, rest)
        below = part(L, half, rest, 0, half)
        if transposed:
            substitute(part(L, half, rest, half, rest), right, True)
            multiply(right, below, left, -1, 1)
            substitute(part(L, 0, half, 0, half), left, True)
        else:
            substitute(part(L, 0, half, 0, half), left, False)
            multiply(left, flip(below), right, -1, 1)
            substitute(part(L, half, rest, half, rest), right, False)


def solve_rows(L, B, bint transposed=False):
    """Replace each row b of B by the x with L x = b, or L' x = b; L is lower triangular."""
    cdef View factor = view(L, B, True), b = view(B, B, True)
    cdef unsigned mode
    if not factor.rows == factor.columns == b.columns:
        raise ValueError(f"cannot solve {L.shape} for rows of {B.shape}")
    with nogil:
        mode = rk_flush_subnormals()
        substitute(factor, b, transposed)
        rk_restore_subnormals(mode)


def potrf(A):
    """Replace the lower triangle of A by its Cholesky factor; False if there is none."""
    cdef View a = view(A, A, True)
    cdef integer n = count(a.rows), lda = count(a.lead), info = count(0)
    cdef unsigned mode
    if a.rows != a.columns:
        raise ValueError(f"cannot factor {A.shape}")
    with nogil:
        mode = rk_flush_subnormals()
        routines(a).potrf(b"U", &n, a.data, &lda, &info)
        rk_restore_subnormals(mode)
    # OpenBLAS does not report a NaN pivot.
    return info.narrow == 0 and bool(np.isfinite(A.diagonal()).all())


cdef void triangular(View L, View B, double alpha, bint left, bint transposed) noexcept nogil:
    cdef integer m = count(B.rows), n = count(B.columns), ldl = count(L.lead), ldb = count(B.lead)
    cdef scalar factor = number(alpha, B)
    cdef const char *side = "R" if left else "L"
    routines(B).trmm(side, b"U", flag(transposed), b"N", &n, &m, &factor, L.data, &ldl,
                     B.data, &ldb)


def trmm(L, B, double alpha=1, *, bint left=True, bint transposed=False):
    """Replace B by alpha L B, or alpha B L; with `transposed`, L' stands for the lower L."""
    cdef View factor = view(L, B, True), b = view(B, B, True)
    cdef unsigned mode
    if not factor.rows == factor.columns == (b.rows if left else b.columns):
        raise ValueError(f"cannot multiply {B.shape} by the triangle {L.shape}")
    with nogil:
        mode = rk_flush_subnormals()
        triangular(factor, b, alpha, left, transposed)
        rk_restore_subnormals(mode)


cdef void invert(View L) noexcept nogil:
    """Halving puts most of the work in trmm, which runs three times as fast as a small trtri."""
    cdef Py_ssize_t half = L.rows // 16 * 8, rest = L.rows - half
    cdef integer n = count(L.rows), lda = count(L.lead), info = count(0)
    if L.rows <= 24:
        routines(L).trtri(b"U", b"N", &n, L.data, &lda, &info)
        return
    invert(part(L, 0, half, 0, half))
    invert(part(L, half, rest, half, rest))
    triangular(part(L, 0, half, 0, half), part(L, half, rest, 0, half), -1, False, False)
    triangular(part(L, half, rest, half, rest), part(L, half, rest, 0, half), 1, True, False)


cdef View square_view(L) except *:
    cdef View factor = view(L, L, True)
    if factor.rows != factor.columns:
        raise ValueError(f"expected a square matrix, got {L.shape}")
    return factor


def trtri(L):
    """Replace the lower triangle L, whose diagonal has no zero, by its inverse and zeros above."""
    cdef View factor = square_view(L)
    cdef Py_ssize_t i
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        invert(factor)
        rk_restore_subnormals(mode)
        for i in range(1, factor.rows):
            memset(part(factor, i - 1, 1, i, 0).data, 0, (factor.rows - i) * factor.itemsize)


def lauum(L):
    """Replace the lower triangle L by that of L'L."""
    cdef View a = square_view(L)
    cdef integer n = count(a.rows), lda = count(a.lead), info = count(0)
    cdef unsigned mode
    with nogil:
        mode = rk_flush_subnormals()
        routines(a).lauum(b"U", &n, a.data, &lda, &info)
        rk_restore_subnormals(mode)


def syevd(double[:, ::1] A):
    """The ascending eigenvalues of a symmetric A. A's rows become the eigenvectors."""
    cdef Py_ssize_t size = A.shape[0]
    if not 0 < A.shape[1] == size < 32000:
        raise ValueError("LAPACK's workspace limits eigenvalues to square orders below 32000")
    values = np.empty(size)
    cdef double[::1] value = values, work = np.empty(1 + 128 * size + 2 * size * size)
    cdef int64_t[::1] indices = np.empty(3 + 5 * size, np.int64)
    cdef integer n = count(size), info = count(0)
    cdef integer n_work = count(work.shape[0]), n_indices = count(indices.shape[0])
    with nogil:
        doubles.syevd(b"V", b"L", &n, &A[0, 0], &n, &value[0], &work[0], &n_work,
                      &indices[0], &n_indices, &info)
    if info.narrow:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values


cdef bint factor(View A, double least) noexcept nogil:
    """Cholesky in place; false unless each squared pivot is over `least` times its own entry."""
    cdef integer n = count(A.rows), lda = count(A.lead), info = count(0)
    cdef double *a = <double *>A.data
    cdef Py_ssize_t i, j
    cdef double entry
    doubles.potrf(b"U", &n, a, &lda, &info)
    for i in range(0 if info.narrow else A.rows):
        entry = 0
        for j in range(i + 1):
            entry += a[i * A.lead + j] * a[i * A.lead + j]
        if not a[i * A.lead + i] * a[i * A.lead + i] > least * entry:
            return False
    return info.narrow == 0


cdef class Ridge:
    """The normal equations of a small weighted ridge problem, formed and factored in one call.

    A starts with K(X, Z), and has room for a column of ones if there is an intercept, and for y. It
    is lost, and so is K = K(Z, Z). The rows' weights are `unit` times the squares of any `roots`.
    With `whiten`, the unknowns are the coefficients of orthonormal features.
    """

    cdef View H, L
    cdef object arrays
    cdef bint whiten
    #: Whether the factors can be used, and the weights that they give, with any intercept last.
    cdef readonly bint sound
    cdef readonly object solution

    def __init__(self, rows, double[:, ::1] K, const double[:, ::1] y, const double[::1] roots,
                 double unit, double reg, bint whiten, double least):
        cdef double[:, ::1] A = rows
        cdef Py_ssize_t i, j, m = A.shape[0], n = K.shape[0], k = y.shape[1], size = A.shape[1] - k
        cdef bint weighted = roots is not None
        if not (0 < n == K.shape[1] and n <= size <= n + 1 and 0 < m == y.shape[0]
                and (not weighted or roots.shape[0] == m)):
            raise ValueError("the matrices of a ridge problem do not fit each other")
        squares = np.zeros((size + k, size + k))
        cdef double[:, ::1] H = squares
        cdef View a = view_of[double](A, True), whole = view_of[double](H, True)
        cdef unsigned mode
        self.H, self.L = part(whole, 0, size, 0, size), view_of[double](K, True)
        self.arrays, self.whiten = (H, K), whiten
        with nogil:
            mode = rk_flush_subnormals()
            for i in range(n):
                for j in range(i + 1):
                    H[i, j] = reg * ((1.0 if i == j else 0.0) if whiten else K[i, j])
            self.sound = not whiten or factor(self.L, least)
            if self.sound and whiten:
                substitute(self.L, part(a, 0, m, 0, n), False)
            for i in range(m):
                for j in range(n, size):
                    A[i, j] = 1
                for j in range(k):
                    A[i, size + j] = y[i, j]
                for j in range(size + k if weighted else 0):
                    A[i, j] *= roots[i]
            rk_restore_subnormals(mode)
        if self.sound:
            add_squares(rows, slice(0, size + k), slice(0, size + k), squares, unit)
            self.sound = factor(self.H, least)
        if self.sound:
            self.finish(part(whole, size, k, 0, size))
        self.solution = squares[size:, :size].T.copy()

    cdef void finish(self, View B) noexcept nogil:
        substitute(self.H, B, False)
        substitute(self.H, B, True)
        if self.whiten:
            substitute(self.L, part(B, 0, B.rows, 0, self.L.rows), True)

    def excess(self, const double[:, :] d_weights, const double[::1] d_intercept):
        """How far above its least value E is, where its gradients are these."""
        cdef Py_ssize_t j, o, n = self.L.rows, k = d_weights.shape[1]
        if (d_weights.shape[0], d_intercept.shape[0]) != (n, k):
            raise ValueError("the gradients do not fit the problem")
        cdef double[:, ::1] B = np.empty((k, self.H.rows))
        cdef View b = view_of[double](B, True)
        cdef double total = 0
        for o in range(k):
            for j in range(self.H.rows):
                B[o, j] = d_weights[j, o] if j < n else d_intercept[o]
        if self.whiten:
            substitute(self.L, part(b, 0, k, 0, n), False)
        substitute(self.H, b, False)
        for o in range(k):
            for j in range(self.H.rows):
                total += B[o, j] * B[o, j]
        return total / 4
