/* The interface of the vector core: one table of functions per instruction set and precision.
 *
 * Every function is serial, reentrant and free of Python. Matrices are row-major. A `void *`
 * holds float or double, as its table does. An `int` result is 0, or -1 when out of memory. */
#ifndef RK_API_H
#define RK_API_H

#include <stddef.h>
#include <stdint.h>

/* A kernel is a profile phi(t) of one argument t, taken after dividing by the length scale:
 * |x - z|_1 for RK_LAPLACIAN_L1, x.z for RK_POLYNOMIAL and |x - z|^2 for the rest. */
enum rk_kind {
    RK_GAUSSIAN,
    RK_EXPONENTIAL,
    RK_MATERN32,
    RK_MATERN52,
    RK_INVERSE_MULTIQUADRIC,
    RK_LAPLACIAN_L1,
    RK_POLYNOMIAL,
    RK_POLYHARMONIC,
    RK_MULTIQUADRIC
};

typedef struct {
    int kind;
    double offset, power;
} rk_profile;

/* Centres packed into panels: [panel][feature][lane]. */
typedef struct {
    rk_profile profile;
    ptrdiff_t n, d;
    void *memory;        /* the one allocation behind the arrays below; release with free() */
    void *inverse_scale; /* d */
    ptrdiff_t origins;   /* more than one only for distant clusters, as origins.h explains */
    void *shift;         /* origins x d: each centre in `scaled` is measured from the nearest */
    void *raw;           /* panels of the centres as given */
    void *scaled;        /* panels of -2 (z - shift) / scale; of z / scale for RK_POLYNOMIAL */
    void *norms;         /* |(z - shift) / scale|^2 for each centre */
    void *bridges;       /* with several origins, panels of the terms that join them */
} rk_centers;

/* A nested kernel is a formula in postfix order: each node follows its operands. */
enum rk_operation { RK_LEAF, RK_CONSTANT, RK_AMPLIFY, RK_ADD, RK_MULTIPLY };

typedef struct {
    int operation;
    double amplitude;          /* of RK_CONSTANT and RK_AMPLIFY */
    const rk_centers *centers; /* of RK_LEAF. Leaves may differ in d, but not in n. */
} rk_node;

/* K(X, Z[start:stop]), for m rows. */
typedef struct {
    const rk_node *nodes;
    const void **X; /* for each node that is a leaf, the rows in that leaf's features */
    ptrdiff_t size; /* of both */
    ptrdiff_t m, start, stop;
} rk_block;

/* What to make of a block K while its tiles are in cache. A NULL factor leaves its result out. */
typedef struct {
    ptrdiff_t k;
    const void *W, *T; /* n x k and m x k */
    void *ahead;       /* receives K W */
    void *back;        /* receives K'T */
    /* Row i of K, times factors[i], is added to row i % period of `folded`. */
    const void *factors;
    void *folded;
    ptrdiff_t period, stride; /* the period is at most RK_PERIOD */
    /* In T's place: row i of `ahead` becomes p[i] (K W + intercept), and goes back. */
    const void *p, *intercept;
} rk_products;

#define RK_PERIOD 48

/* Turns the predictions of rows [first, first + count) into p_i V'(f_i, y_i), in place. */
typedef void (*rk_slopes)(void *context, ptrdiff_t first, ptrdiff_t count, double *f);

/* What a fused pass writes. A NULL member is not computed. */
typedef struct {
    double *d_weights;   /* n x k */
    double *d_centers;   /* n x d */
    double *d_log_scale; /* d */
} rk_gradients;

/* The matrix A in sum_ij A_ij K_ij, whose gradients are wanted: `dense`, or if that is NULL,
 * T W', where T is what `slopes` makes of K W. */
typedef struct {
    const double *W;
    ptrdiff_t k;
    rk_slopes slopes;
    void *context;
    double *d_weights; /* receives K'T, unless it is NULL */
    const double *dense;
    ptrdiff_t stride; /* between the rows of `dense` */
    double *total;    /* with `dense`, the sum is added to this */
} rk_adjoint;

/* The gradients in what belongs to one node. A NULL member is not computed. */
typedef struct {
    double *d_rows;      /* m x d; added to */
    double *d_centers;   /* n x d */
    double *d_log_scale; /* d */
    double *d_log_shape; /* 2, in the logs of offset and power, or of the amplitude; added to */
} rk_node_gradients;

/* A change s of the weights c is to minimise s'K s / 2 - residuals's + epsilon'|c + s|, keeping
 * their sum and staying within [low, high], which holds 0. */
typedef struct {
    ptrdiff_t size; /* a multiple of 16 */
    const void *K;  /* in the table's precision, which is also that of the steps' residuals */
    const double *residuals, *low, *high, *epsilon;
    double *weights;
} rk_dual;

/* out += factor L'R, for m x `rows` and m x `columns` parts of one matrix. If they are the same
 * part, only the lower triangle is touched. */
typedef struct {
    const void *left, *right;
    ptrdiff_t m, rows, columns, stride;
    void *out;
    ptrdiff_t out_stride;
    double factor;
} rk_squares;

/* f = K w and back += K'(bends f + slopes), for a contiguous m x n matrix K. */
typedef struct {
    const double *K, *w, *bends, *slopes;
    ptrdiff_t m, n;
    double *f, *back;
} rk_trip;

/* The anchors of a local model's cells, in groups of RK_GROUP: [group][feature][lane]. `low` and
 * `high` are the corners of each group's bounding box, and are laid out in groups alike. */
typedef struct {
    ptrdiff_t groups, d;
    const double *points, *low, *high;
} rk_anchors;

#define RK_GROUP 32
#define RK_NEAREST 4

/* (K + diag(noise)) weights = y, for n rows and k outputs. Only K's upper triangle is read. The
 * rows after the first `kept` also get their predictions and variances from those alone. With
 * U'U = K + diag(noise), the last four are U'^-1 y, the 1 / U_ii, the diagonal of (U'U)^-1 and all
 * of it. Each is left out if it or an earlier one is NULL. */
typedef struct {
    ptrdiff_t n, kept, k, stride;
    const double *K, *noise, *y;
    double *weights, *predictions, *variances;
    double *whitened, *pivots, *diagonal, *inverse;
} rk_cell;

typedef struct {
    /* Packs the n rows of Z: `prepare`, and then `fill` for all of them. */
    int (*pack)(rk_centers *centers, const double *scale, const void *Z);
    int (*prepare)(rk_centers *centers, const double *scale, const void *Z);
    void (*fill)(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *Z);
    /* out = K(X, Z[start:stop]), with `stride` elements between rows of out. */
    int (*gram)(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                ptrdiff_t m, void *out, ptrdiff_t stride);
    /* out = K(X, Z[start:stop]) W, for W of stop - start rows and k columns. */
    int (*product)(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                   ptrdiff_t m, const void *W, ptrdiff_t k, void *out);
    /* The gradients of sum_i p_i V(f_i), f = K(X, Z[start:stop]) W. NULL in float tables. */
    int (*fused)(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const double *X,
                 ptrdiff_t m, const double *W, ptrdiff_t k, rk_slopes slopes, void *context,
                 const rk_gradients *out);
    /* t = phi(t) for `count` values. */
    void (*apply)(const rk_profile *profile, void *t, ptrdiff_t count);
    /* Improves the weights until no pair's slope exceeds `tolerance`, or for `most` steps.
     * Returns the steps taken, or -1. */
    ptrdiff_t (*pair_steps)(const rk_dual *dual, double tolerance, ptrdiff_t most);
    /* `gram`, `product` and `fused` are the one-leaf cases of these three. The last has one `out`
     * for each node, and is NULL in float tables. */
    int (*block_gram)(const rk_block *block, void *out, ptrdiff_t stride);
    int (*block_product)(const rk_block *block, const rk_products *wanted);
    int (*block_gradients)(const rk_block *block, const rk_adjoint *adjoint,
                           const rk_node_gradients *out);
    int (*squares)(const rk_squares *task);
    /* The rest are NULL in float tables. */
    void (*round_trip)(const rk_trip *task);
    /* The RK_NEAREST nearest anchors of each of m rows, in order, and their squared distances. */
    int (*nearest)(const rk_anchors *anchors, const double *X, ptrdiff_t m, int32_t *nearest,
                   double *squares);
    int (*solve_cell)(const rk_cell *cell);
    /* Solves a square system for the k columns after it, in place, and gives the least pivot. Rows
     * are `stride` apart, with room for a multiple of RK_GROUP entries. */
    double (*eliminate)(double *A, ptrdiff_t size, ptrdiff_t k, ptrdiff_t stride);
} rk_table;

/* `start` above is a multiple of this, which every panel width divides. */
#define RK_ALIGN 64

typedef struct {
    const char *name;
    const rk_table *f32, *f64;
} rk_variant;

/* Fills in the variants that this CPU can run, fastest first, and returns their number. */
#define RK_MAX_VARIANTS 4
int rk_variants(rk_variant *variants);

#endif
