"""The vector core's entry points: Gram blocks, products, the fused pass and the dual solver."""

from cpython.buffer cimport (PyBUF_C_CONTIGUOUS, PyBUF_STRIDED, PyBUF_STRIDED_RO, PyBuffer_Release,
                             PyObject_GetBuffer)
from cython cimport floating
from libc.math cimport fabs
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from . cimport core
from .pointwise cimport Pointwise

import os

import numpy as np

from .pointwise import LARGEST

ALIGN, PERIOD = core.RK_ALIGN, core.RK_PERIOD
KINDS = {
    "gaussian": core.RK_GAUSSIAN,
    "exponential": core.RK_EXPONENTIAL,
    "matern32": core.RK_MATERN32,
    "matern52": core.RK_MATERN52,
    "inverse_multiquadric": core.RK_INVERSE_MULTIQUADRIC,
    "laplacian_l1": core.RK_LAPLACIAN_L1,
    "polynomial": core.RK_POLYNOMIAL,
    "polyharmonic": core.RK_POLYHARMONIC,
    "multiquadric": core.RK_MULTIQUADRIC,
}
OPERATIONS = {
    "leaf": core.RK_LEAF,
    "constant": core.RK_CONSTANT,
    "amplify": core.RK_AMPLIFY,
    "add": core.RK_ADD,
    "multiply": core.RK_MULTIPLY,
}

cdef core.rk_variant variants[core.RK_MAX_VARIANTS]
cdef int n_variants = core.rk_variants(variants)
cdef core.rk_variant *chosen = variants


def available():
    """The variants that this CPU can run, fastest first."""
    return [variants[i].name.decode() for i in range(n_variants)]


def selected():
    return chosen.name.decode()


cdef const core.rk_table *current_table() noexcept:
    """The chosen variant's float64 functions."""
    return chosen.f64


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


def add_squares(A, rows, columns, out, double factor):
    """Add factor A'A to a block of out, whose slices are apart or the same.

    On the diagonal only the lower triangle is touched. Both matrices have contiguous rows.
    """
    cdef Py_ssize_t size = out.itemsize, top = rows.start, side = columns.start
    cdef Matrix a = borrow(A, size, PyBUF_STRIDED_RO), to = borrow(out, size, PyBUF_STRIDED)
    expect(to, a.columns, a.columns)
    if a.columns > 1 and a.rows and not a.view.strides[1] == to.view.strides[1] == size:
        raise ValueError("expected matrices with contiguous rows")
    cdef core.rk_squares task = core.rk_squares(
        <char *>a.view.buf + top * size, <char *>a.view.buf + side * size, a.rows,
        rows.stop - top, columns.stop - side, a.view.strides[0] // size,
        <char *>to.view.buf + top * to.view.strides[0] + side * size, to.view.strides[0] // size,
        factor)
    cdef const core.rk_table *table = chosen.f32 if size == 4 else chosen.f64
    with nogil:
        status = table.squares(&task)
    allocated(status)


def round_trip(const double[:, ::1] K, const double[::1] w, const double[::1] bends,
               const double[::1] slopes, double[::1] f, double[::1] back):
    """Set f = K w, and add K'(bends f + slopes) to `back`."""
    cdef Py_ssize_t m = K.shape[0], n = K.shape[1]
    if not (n == w.shape[0] == back.shape[0] and m == bends.shape[0] == slopes.shape[0]
            and m == f.shape[0]):
        raise ValueError("expected vectors as long as the sides of K")
    cdef core.rk_trip task = core.rk_trip(
        &K[0, 0], &w[0], &bends[0], &slopes[0], m, n, &f[0], &back[0])
    with nogil:
        chosen.f64.round_trip(&task)


def pair_steps(const floating[:, ::1] K, double[:, ::1] state, double tolerance, Py_ssize_t most):
    """Run the dual solver. The rows of `state` are weights, residuals, low, high and epsilon."""
    cdef Py_ssize_t q = K.shape[0], steps
    if not q or q % 16 or (K.shape[1], state.shape[0], state.shape[1]) != (q, 5, q):
        raise ValueError("expected a square K, of a multiple of 16 rows, and 5 rows of state")
    cdef core.rk_dual dual = core.rk_dual(
        q, &K[0, 0], &state[1, 0], &state[2, 0], &state[3, 0], &state[4, 0], &state[0, 0])
    cdef const core.rk_table *table = chosen.f64 if floating is double else chosen.f32
    with nogil:
        steps = table.pair_steps(&dual, tolerance, most)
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


cdef class Caller:
    """Gives each block of the fused pass to a LossFunction, and keeps the first exception.

    A block takes only microseconds, so a result that is plainly sound is accepted here.
    """

    cdef LossSum *state
    cdef object loss, function, error
    cdef bint tested

    cdef int block(self, Py_ssize_t first, Py_ssize_t count, double *f) except -1:
        cdef LossSum *state = self.state
        cdef Py_ssize_t i, o, k = state.k
        cdef const double *terms[3]
        cdef double weight, value = 0
        for i in range(count):
            for o in range(k):
                f[i * k + o] += state.intercept[o]
        cdef tuple shape = (count, k)
        if k == 1:
            shape = (count,)
        result = self.function(self.copied(f, k, shape), self.targets(first, shape))
        if not (self.tested and is_sound(result, shape, count * k, terms)):
            shape, self.tested = (count, k), True
            result = self.loss.checked(result, self.copied(f, k, shape), self.targets(first, shape))
            terms[0], terms[1] = address(result[0]), address(result[1])
        for i in range(count):
            weight = state.unit * state.p[first + i] if state.p else state.unit
            for o in range(k):
                value += weight * terms[0][i * k + o] if weight != 0 else 0
                f[i * k + o] = weight * terms[1][i * k + o]
                state.d_intercept[o] += f[i * k + o]
        state.value += value
        return 0

    cdef object targets(self, Py_ssize_t first, tuple shape):
        return self.copied(self.state.y + first * self.state.y_stride, self.state.y_stride, shape)

    cdef object copied(self, const double *rows, Py_ssize_t stride, tuple shape):
        array = empty(shape)
        cdef double *to = address(array)
        cdef Py_ssize_t i, o, k = self.state.k
        for i in range(<Py_ssize_t>shape[0]):
            for o in range(k):
                to[i * k + o] = rows[i * stride + o]
        return array


cdef object empty = np.empty, ndarray = np.ndarray, FLOAT64 = np.dtype(np.float64)
cdef double largest = LARGEST


cdef bint is_sound(result, tuple shape, Py_ssize_t size, const double **terms) except -1:
    """Whether these are three plain arrays of moderate numbers, the last without negative ones."""
    cdef Py_ssize_t t, i
    cdef bint sound = True
    if type(result) is not tuple or len(result) != 3:
        return False
    for t in range(3):
        part = result[t]
        if type(part) is not ndarray or part.dtype is not FLOAT64 or part.shape != shape:
            return False
        if not part.flags.carray:
            return False
        terms[t] = address(part)
    for i in range(size):
        sound &= (fabs(terms[0][i]) <= largest) & (fabs(terms[1][i]) <= largest)
        sound &= (terms[2][i] >= 0) & (terms[2][i] <= largest)
    return sound


cdef void called_slopes(void *context, ptrdiff_t first, ptrdiff_t count,
                        double *f) noexcept with gil:
    cdef Caller caller = <Caller>context
    try:
        if caller.error is None:
            caller.block(first, count, f)
            return
    except BaseException as error:
        caller.error = error
    memset(f, 0, count * caller.state.k * sizeof(double))


cdef class Block:
    """K(X, Z[start:stop]) as the core is told of it, with the buffers that it borrows."""

    cdef core.rk_block spec
    cdef list borrowed

    def __dealloc__(self):
        free(self.spec.X)


cdef class Formula:
    """A nested kernel with its centres packed. Each method works on the columns Z[start:stop].

    `nodes` are in postfix order, each an operation, an amplitude and, for a leaf, its Centers.
    X is a list with the rows as each leaf sees them; a formula without leaves takes any one
    matrix of rows.
    """

    def __init__(self, list nodes, Py_ssize_t n, Py_ssize_t itemsize):
        cdef Centers leaf
        cdef Py_ssize_t s
        self.prepare(len(nodes), n, itemsize)
        self.leaves = [node[2] for node in nodes]
        for s, (operation, amplitude, leaf) in enumerate(nodes):
            self.nodes[s] = core.rk_node(OPERATIONS[operation], amplitude, NULL)
            if leaf is not None:
                if leaf.n != n or leaf.itemsize != itemsize:
                    raise ValueError("the leaves do not fit the formula")
                self.nodes[s].centers, self.table = &leaf.packed, leaf.table

    def __dealloc__(self):
        free(self.nodes)

    cdef int prepare(self, Py_ssize_t size, Py_ssize_t n, Py_ssize_t itemsize) except -1:
        self.size, self.n, self.itemsize = size, n, itemsize
        self.table = chosen.f32 if itemsize == 4 else chosen.f64
        self.nodes = <core.rk_node *>calloc(size, sizeof(core.rk_node))
        return allocated(self.nodes == NULL)

    def gram(self, list X, out, Py_ssize_t start, Py_ssize_t stop):
        """out = K(X, Z). Each row of `out` is contiguous."""
        cdef Block block = new_block(self, X, start, stop)
        cdef Matrix to = borrow_rows(out, self.itemsize, PyBUF_STRIDED, block)
        cdef int status
        with nogil:
            status = self.table.block_gram(
                &block.spec, to.view.buf, to.view.strides[0] // self.itemsize)
        allocated(status)

    def product(self, list X, W, out, Py_ssize_t start, Py_ssize_t stop):
        """out = K(X, Z) W"""
        cdef Block block = new_block(self, X, start, stop)
        cdef Matrix w = borrow(W, self.itemsize), to = borrow(out, self.itemsize)
        expect(w, stop - start, w.columns)
        expect(to, block.spec.m, w.columns)
        products(self, block, core.rk_products(
            w.columns, w.view.buf, NULL, to.view.buf, NULL, NULL, NULL, 0, 0, NULL, NULL))

    def both_ways(self, list X, W, T, Py_ssize_t start, Py_ssize_t stop):
        """K(X, Z) W and K(X, Z)' T, from one evaluation of K."""
        cdef Block block = new_block(self, X, start, stop)
        cdef Matrix w = borrow(W, self.itemsize), t = borrow(T, self.itemsize)
        expect(w, stop - start, t.columns)
        expect(t, block.spec.m, t.columns)
        ahead, back = np.empty_like(T), np.empty_like(W)
        products(self, block, core.rk_products(
            t.columns, w.view.buf, t.view.buf, address(ahead), address(back), NULL, NULL, 0, 0,
            NULL, NULL))
        return ahead, back

    def normal(self, list X, p, W, intercept):
        """T = p (K W + intercept) and K' T, for K = K(X, Z), a column p and a row `intercept`."""
        cdef Block block = new_block(self, X, 0, self.n)
        cdef Matrix w = borrow(W, self.itemsize), factors = borrow(p, self.itemsize)
        cdef Matrix b = borrow(intercept, self.itemsize)
        expect(w, self.n, w.columns)
        expect(factors, block.spec.m, 1)
        expect(b, 1, w.columns)
        ahead, back = np.empty((factors.rows, w.columns), W.dtype), np.empty_like(W)
        products(self, block, core.rk_products(
            w.columns, w.view.buf, NULL, address(ahead), address(back), NULL, NULL, 0, 0,
            factors.view.buf, b.view.buf))
        return ahead, back

    def fold(self, list X, const double[::1] factors, T, out):
        """Add row i of K(X, Z), times its factor, to row i % len(out) of `out`. Returns K' T."""
        cdef Block block = new_block(self, X, 0, self.n)
        cdef Matrix t = borrow(T, 8), to = borrow(out, 8, PyBUF_STRIDED)
        expect(t, block.spec.m, t.columns)
        expect(to, min(max(to.rows, 1), core.RK_PERIOD), self.n)
        if self.itemsize != 8 or factors.shape[0] != t.rows or out.strides[1] != 8:
            raise ValueError("a fold needs float64, a factor for each row, and contiguous rows")
        back = np.empty((self.n, t.columns))
        products(self, block, core.rk_products(
            t.columns, NULL, t.view.buf, NULL, address(back), &factors[0], to.view.buf, to.rows,
            to.view.strides[0] // 8, NULL, NULL))
        return back

    def fused(self, list X, y, const double[::1] p, double unit, W, const double[::1] intercept,
              loss, bint weights, list wanted, Py_ssize_t start, Py_ssize_t stop):
        """sum_i unit p_i V(f_i + intercept, y_i), and its gradients.

        Returns the value, the gradients in the intercept and, if `weights`, in those, and the
        nodes' `gradients`. y = None is 0, and p = None is 1. `loss` is a Pointwise, or a
        LossFunction, whose floor is left to the caller.
        """
        cdef Block block = new_block(self, X, start, stop)
        cdef Matrix w = borrow(W, 8)
        cdef Py_ssize_t m = block.spec.m, n = stop - start, k = intercept.shape[0]
        expect(w, n, k)
        if p is not None and p.shape[0] != m:
            raise ValueError("the fused pass needs one weight per row")
        cdef Matrix targets = borrow(np.zeros((1, k)) if y is None else y, 8)
        expect(targets, 1 if y is None else m, k)

        small = np.zeros((2, k))
        d_weights = np.empty((n, k)) if weights else None
        cdef LossSum state = LossSum(
            <void *>loss, k, <double *>targets.view.buf, 0 if y is None else k,
            NULL, unit, &intercept[0], address(small), address(small) + k, 0)
        if p is not None:
            state.p = &p[0]
        cdef core.rk_adjoint adjoint = core.rk_adjoint(
            <double *>w.view.buf, k, loss_slopes, &state, address(d_weights), NULL, 0, NULL)
        cdef Caller caller = None
        if not isinstance(loss, Pointwise):
            caller = Caller()
            caller.state, caller.loss, caller.function = &state, loss, loss.function
            caller.tested = loss.tested
            adjoint.slopes, adjoint.context = called_slopes, <void *>caller
        found = gradients(self, block, &adjoint, wanted)
        if caller is not None and caller.error is not None:
            raise caller.error
        return state.value, small[0], d_weights, found

    def contract(self, list X, G, list wanted, Py_ssize_t start, Py_ssize_t stop):
        """The sum of G * K(X, Z), and the nodes' `gradients`. Each row of G is contiguous."""
        cdef Block block = new_block(self, X, start, stop)
        cdef Matrix g = borrow_rows(G, 8, PyBUF_STRIDED_RO, block)
        cdef double total = 0
        cdef core.rk_adjoint adjoint = core.rk_adjoint(
            NULL, 0, NULL, NULL, NULL, <double *>g.view.buf, g.view.strides[0] // 8, &total)
        found = gradients(self, block, &adjoint, wanted)
        return total, found


cdef class Centers(Formula):
    """Centres Z packed for the tiles: the formula of one leaf.

    `scales` is repeated along the features as often as it fits. Unless `filled`, the caller must
    `fill` all of Z before any other call, which lets threads share that work.
    """

    def __init__(self, tuple profile, tuple scales, Z, bint filled=True):
        cdef Matrix points = borrow(Z, Z.itemsize)
        cdef Py_ssize_t f, count = len(scales)
        cdef int status
        if not count or points.columns % count:
            raise ValueError("the scales do not fit the centres")
        self.prepare(1, points.rows, points.view.itemsize)
        self.nodes[0] = core.rk_node(core.RK_LEAF, 1, &self.packed)
        self.packed.profile = as_profile(profile)
        self.packed.n, self.packed.d = points.rows, points.columns
        cdef double *scale = <double *>calloc(points.columns, sizeof(double))
        allocated(scale == NULL)
        try:
            for f in range(points.columns):
                scale[f] = scales[f] if f < count else scale[f - count]
            with nogil:
                status = (self.table.pack if filled else self.table.prepare)(
                    &self.packed, scale, points.view.buf)
        finally:
            free(scale)
        allocated(status)

    def __dealloc__(self):
        free(self.packed.memory)

    def fill(self, Z, span):
        cdef Matrix points = borrow(Z, self.itemsize)
        cdef Py_ssize_t start = span.start, stop = span.stop
        expect(points, self.n, self.packed.d)
        check_range(self, start, stop)
        with nogil:
            self.table.fill(&self.packed, start, stop, points.view.buf)

    def measure_rows_from(self, const double[::1] origin):
        """Make a float64 polynomial's argument (x - origin).z, at no cost for each row."""
        if self.packed.profile.kind != core.RK_POLYNOMIAL or self.itemsize != 8:
            raise ValueError("only a polynomial's rows can be moved, and only in float64")
        if origin.shape[0] != self.packed.d:
            raise ValueError("the origin does not fit the centres")
        memcpy(self.packed.shift, &origin[0], origin.shape[0] * sizeof(double))


cdef int check_range(Formula formula, Py_ssize_t start, Py_ssize_t stop) except -1:
    if start % core.RK_ALIGN or not 0 <= start <= stop <= formula.n:
        raise ValueError("the range does not fit the centres")
    return 0


cdef Block new_block(Formula formula, list X, Py_ssize_t start, Py_ssize_t stop):
    cdef Block block = Block.__new__(Block)
    cdef Matrix rows
    cdef Py_ssize_t s
    check_range(formula, start, stop)
    inputs = iter(X)
    block.spec = core.rk_block(formula.nodes, <const void **>calloc(formula.size, sizeof(void *)),
                               formula.size, len(X[0]), start, stop)
    allocated(block.spec.X == NULL)
    block.borrowed = []
    for s in range(formula.size):
        if formula.nodes[s].centers:
            rows = borrow(next(inputs), formula.itemsize)
            expect(rows, block.spec.m, formula.nodes[s].centers.d)
            block.borrowed.append(rows)
            block.spec.X[s] = rows.view.buf
    return block


cdef Matrix borrow_rows(array, Py_ssize_t itemsize, int flags, Block block):
    """A matrix of the block's shape, whose rows may lie apart."""
    cdef Matrix matrix = borrow(array, itemsize, flags)
    expect(matrix, block.spec.m, block.spec.stop - block.spec.start)
    if matrix.rows and matrix.columns > 1 and matrix.view.strides[1] != itemsize:
        raise ValueError("the rows of the matrix are not contiguous")
    return matrix


cdef int products(Formula formula, Block block, core.rk_products wanted) except -1:
    cdef int status
    with nogil:
        status = formula.table.block_product(&block.spec, &wanted)
    return allocated(status)


cdef list gradients(Formula formula, Block block, const core.rk_adjoint *adjoint, list wanted):
    """For each node, the members of rk_node_gradients, as arrays or None.

    `wanted` has three flags for each node: for its rows, its centres and its parameters.
    """
    if formula.itemsize != 8 or (wanted is not None and len(wanted) != formula.size):
        raise ValueError("gradients need float64 centres, and flags for each node")
    cdef Py_ssize_t s, d, m = block.spec.m, n = block.spec.stop - block.spec.start
    cdef int status
    cdef list found = []
    cdef core.rk_node_gradients *out = <core.rk_node_gradients *>calloc(
        formula.size, sizeof(core.rk_node_gradients))
    allocated(out == NULL)
    try:
        for s in range(0 if wanted is None else formula.size):
            rows, centers, parameters = wanted[s]
            d = formula.nodes[s].centers.d if formula.nodes[s].centers else 0
            own = (np.zeros((m, d)) if rows and d else None,
                   np.empty((n, d)) if centers and d else None,
                   np.empty(d) if parameters and d else None,
                   np.zeros(2) if parameters else None)
            out[s] = core.rk_node_gradients(
                address(own[0]), address(own[1]), address(own[2]), address(own[3]))
            found.append(own)
        with nogil:
            status = formula.table.block_gradients(&block.spec, adjoint, out)
    finally:
        free(out)
    allocated(status)
    return found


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
