# Declarations of the vector core; simd/api.h says what each one does.

from libc.stdint cimport int32_t


cdef extern from "api.h" nogil:
    enum:
        RK_GAUSSIAN, RK_EXPONENTIAL, RK_MATERN32, RK_MATERN52
        RK_INVERSE_MULTIQUADRIC, RK_LAPLACIAN_L1, RK_POLYNOMIAL
        RK_POLYHARMONIC, RK_MULTIQUADRIC
        RK_LEAF, RK_CONSTANT, RK_AMPLIFY, RK_ADD, RK_MULTIPLY
        RK_ALIGN, RK_PERIOD, RK_MAX_VARIANTS, RK_GROUP, RK_NEAREST

    ctypedef struct rk_profile:
        int kind
        double offset, power

    ctypedef struct rk_centers:
        rk_profile profile
        ptrdiff_t n, d
        void *memory
        void *shift

    ctypedef struct rk_node:
        int operation
        double amplitude
        const rk_centers *centers

    ctypedef struct rk_block:
        const rk_node *nodes
        const void **X
        ptrdiff_t size, m, start, stop

    ctypedef struct rk_products:
        ptrdiff_t k
        const void *W
        const void *T
        void *ahead
        void *back
        const void *factors
        void *folded
        ptrdiff_t period, stride
        const void *p
        const void *intercept

    ctypedef void (*rk_slopes)(void *, ptrdiff_t, ptrdiff_t, double *) noexcept nogil

    ctypedef struct rk_gradients:
        double *d_weights
        double *d_centers
        double *d_log_scale

    ctypedef struct rk_adjoint:
        const double *W
        ptrdiff_t k
        rk_slopes slopes
        void *context
        double *d_weights
        const double *dense
        ptrdiff_t stride
        double *total

    ctypedef struct rk_node_gradients:
        double *d_rows
        double *d_centers
        double *d_log_scale
        double *d_log_shape

    ctypedef struct rk_dual:
        ptrdiff_t size
        const void *K
        const double *residuals
        const double *low
        const double *high
        const double *epsilon
        double *weights

    ctypedef struct rk_squares:
        const void *left
        const void *right
        ptrdiff_t m, rows, columns, stride
        void *out
        ptrdiff_t out_stride
        double factor

    ctypedef struct rk_trip:
        const double *K
        const double *w
        const double *bends
        const double *slopes
        ptrdiff_t m, n
        double *f
        double *back

    ctypedef struct rk_anchors:
        ptrdiff_t groups, d
        const double *points
        const double *low
        const double *high

    ctypedef struct rk_cell:
        ptrdiff_t n, kept, k, stride
        const double *K
        const double *noise
        const double *y
        double *weights
        double *predictions
        double *variances
        double *whitened
        double *pivots
        double *diagonal
        double *inverse

    ctypedef struct rk_table:
        int (*pack)(rk_centers *, const double *, const void *) noexcept nogil
        int (*prepare)(rk_centers *, const double *, const void *) noexcept nogil
        void (*fill)(const rk_centers *, ptrdiff_t, ptrdiff_t, const void *) noexcept nogil
        int (*gram)(const rk_centers *, ptrdiff_t, ptrdiff_t, const void *, ptrdiff_t,
                    void *, ptrdiff_t) noexcept nogil
        int (*product)(const rk_centers *, ptrdiff_t, ptrdiff_t, const void *, ptrdiff_t,
                       const void *, ptrdiff_t, void *) noexcept nogil
        int (*fused)(const rk_centers *, ptrdiff_t, ptrdiff_t, const double *, ptrdiff_t,
                     const double *, ptrdiff_t, rk_slopes, void *,
                     const rk_gradients *) noexcept nogil
        void (*apply)(const rk_profile *, void *, ptrdiff_t) noexcept nogil
        ptrdiff_t (*pair_steps)(const rk_dual *, double, ptrdiff_t) noexcept nogil
        int (*block_gram)(const rk_block *, void *, ptrdiff_t) noexcept nogil
        int (*block_product)(const rk_block *, const rk_products *) noexcept nogil
        int (*block_gradients)(const rk_block *, const rk_adjoint *,
                               const rk_node_gradients *) noexcept nogil
        int (*squares)(const rk_squares *) noexcept nogil
        void (*round_trip)(const rk_trip *) noexcept nogil
        int (*nearest)(const rk_anchors *, const double *, ptrdiff_t, int32_t *,
                       double *) noexcept nogil
        int (*solve_cell)(const rk_cell *) noexcept nogil
        double (*eliminate)(double *, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil

    ctypedef struct rk_variant:
        const char *name
        const rk_table *f32
        const rk_table *f64

    int rk_variants(rk_variant *)

cdef extern from "subnormals.h" nogil:
    unsigned rk_flush_subnormals()
    void rk_restore_subnormals(unsigned)
