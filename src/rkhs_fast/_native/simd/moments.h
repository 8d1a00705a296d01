/* The gradients of one leaf, from G_ij: the derivative of the result in the leaf's argument t_ij.
 *
 * dE/dz_j = sum_i G_ij dt_ij/dz_j. For a radial kernel that is 2 (z_j sum_i G_ij - sum_i G_ij x_i),
 * a matrix product, unless it would cancel; and likewise for the rows. G comes as a tile S with
 * G_ij = factor u_i S_ij w_j, and is not formed: u scales the rows, and w the results. */
#ifndef RK_MOMENTS_H
#define RK_MOMENTS_H

#include "forward.h"

typedef struct {
    const rk_centers *centers;
    const row_block *rows;
    rk_node_gradients out;
    ptrdiff_t start, n;
    const real *u, *w; /* w is padded to whole panels */
    real factor;
    int any_direct, block_direct; /* whether `direct` and `row_direct` hold anything */
    void *memory;
    real *d_rows;      /* the current block's part of the output, or NULL */
    real *pulled;      /* u_i x_i, laid out as the scaled rows are */
    real *moments;     /* [panel][feature][lane]: sum_i u_i S_ij x_i */
    real *direct;      /* the same layout: sum_i G_ij dt_ij/dz_j from direct differences */
    real *column_sums; /* sum_i u_i S_ij over the terms in `moments` */
    real *row_sums;    /* a vector per row: sum_j factor S_ij w_j over the same terms */
    real *row_direct;  /* [feature][row], a vector each: the rows' terms from direct differences */
    real *d_log_scale;
    accumulator row_moments; /* sum_j factor S_ij w_j times the scaled centre j */
} leaf_sums;

static int moves_centers(const leaf_sums *l) { return l->out.d_centers || l->out.d_log_scale; }

/* Allocates the arrays of sums whose other members are set. */
static int begin_leaf(leaf_sums *l, ptrdiff_t height)
{
    const ptrdiff_t d = l->centers->d, padded = round_up(l->n, WIDTH), size = padded * d;
    accumulator *f = &l->row_moments;
    *f = new_accumulator(l->n, l->out.d_rows ? d : 0);
    l->memory = allocate(
        9,
        (real **const[]){&l->pulled, &l->moments, &l->direct, &l->column_sums, &l->row_sums,
                         &l->row_direct, &l->d_log_scale, &f->weights, &f->sums},
        (ptrdiff_t[]){height * row_stride(d), size, size, padded, height * LANES,
                      height * f->k * LANES, d, weights_size(f), sums_size(f, height)});
    if (!l->memory) return -1;
    if (l->out.d_rows) {
        const real *scaled = (const real *)l->centers->scaled + l->start * d;
        for (ptrdiff_t j = 0; j < l->n; j++)
            for (ptrdiff_t k = 0; k < d; k++)
                l->moments[j * d + k] =
                    l->factor * l->w[j] * scaled[(j / WIDTH * d + k) * WIDTH + j % WIDTH];
        set_weights(f, l->moments);
    }
    clear(l->moments, size), clear(l->column_sums, padded), clear(l->d_log_scale, d);
    return 0;
}

static void begin_rows(leaf_sums *l, ptrdiff_t first)
{
    const ptrdiff_t d = l->centers->d, count = l->rows->count, stride = l->rows->stride;
    l->d_rows = l->out.d_rows ? l->out.d_rows + first * d : NULL;
    l->block_direct = 0;
    clear(l->row_sums, count * LANES);
    clear(l->row_moments.sums, sums_size(&l->row_moments, count));
    for (ptrdiff_t i = 0; moves_centers(l) && i < count; i++)
        for (ptrdiff_t f = 0; f < d; f++)
            l->pulled[i * stride + f] = l->u[i] * l->rows->scaled[i * stride + f];
}

/* The panel that starts at centre j. If the centres move, `sum` receives sum_rows of S. The product
 * comes first, because its arithmetic hides the wait for S from the second-level cache. */
static void add_moments(leaf_sums *l, ptrdiff_t j, const real *S, vec sum[TILE_VECTORS])
{
    const ptrdiff_t d = l->centers->d, count = l->rows->count;
    vec w[TILE_VECTORS];
    if (moves_centers(l)) {
        multiply((strided){l->pulled, 1, l->rows->stride}, d, S, count, FROM_C, l->moments + j * d);
        sum_rows(S, count, l->u, sum);
        EACH_VECTOR(v) add_to(l->column_sums + j + v * LANES, sum[v]);
    }
    if (l->d_rows) accumulate(&l->row_moments, S, count, j);
    if (!l->d_rows && !l->out.d_log_scale) return;
    EACH_VECTOR(v) w[v] = load(l->w + j + v * LANES) * l->factor;
    for (ptrdiff_t i = 0; i < count; i++) {
        vec along = load(l->row_sums + i * LANES);
        EACH_VECTOR(v) along += load(S + i * WIDTH + v * LANES) * w[v];
        store(l->row_sums + i * LANES, along);
    }
}

/* With g = (z - x) / scale, dt/dz is sign(g) or 2 g, and dt/dlog(scale) is -g times that. */
INLINE void add_differences(leaf_sums *l, ptrdiff_t j, const real *G, const int l1, const int rows)
{
    const ptrdiff_t d = l->centers->d, count = l->rows->count;
    const real *panel = (const real *)l->centers->raw + (l->start + j) * d, *X = l->rows->raw;
    const real *inverse = l->centers->inverse_scale, factor = l1 ? 1 : 2;
    const vec zero = splat(0);
    for (ptrdiff_t k = 0; k < d; k++) {
        vec first[TILE_VECTORS], second[TILE_VECTORS];
        EACH_VECTOR(v) first[v] = second[v] = zero;
        for (ptrdiff_t i = 0; i < count; i++) {
            vec along = zero;
            EACH_VECTOR(v) {
                vec gap = (load(panel + k * WIDTH + v * LANES) - X[i * d + k]) * inverse[k];
                vec g = load(G + i * WIDTH + v * LANES);
                vec term = l1 ? if_greater(gap, zero, g, if_greater(zero, gap, -g, zero)) : g * gap;
                first[v] += term;
                second[v] += term * gap;
                if (rows) along += term;
            }
            if (rows) add_to(l->row_direct + (k * count + i) * LANES, along);
        }
        vec total = zero;
        EACH_VECTOR(v) {
            add_to(l->direct + j * d + k * WIDTH + v * LANES, first[v] * factor);
            total += second[v];
        }
        l->d_log_scale[k] -= factor * sum_lanes(total);
    }
}

/* The same panel by direct differences. G is a tile of scratch space, which may be S. */
static void add_direct(leaf_sums *l, ptrdiff_t j, const real *S, real *G)
{
    const int l1 = l->centers->profile.kind == RK_LAPLACIAN_L1;
    if (!l->any_direct) clear(l->direct, round_up(l->n, WIDTH) * l->centers->d);
    if (l->d_rows && !l->block_direct) clear(l->row_direct, l->rows->count * l->centers->d * LANES);
    l->any_direct = l->block_direct = 1;
    for (ptrdiff_t i = 0; i < l->rows->count; i++) EACH_VECTOR(v) {
        const ptrdiff_t at = i * WIDTH + v * LANES;
        store(G + at, load(S + at) * (load(l->w + j + v * LANES) * (l->factor * l->u[i])));
    }
    if (l->d_rows) l1 ? add_differences(l, j, G, 1, 1) : add_differences(l, j, G, 0, 1);
    else l1 ? add_differences(l, j, G, 1, 0) : add_differences(l, j, G, 0, 0);
}

static void end_rows(leaf_sums *l)
{
    const ptrdiff_t d = l->centers->d, count = l->rows->count;
    const real *inverse = l->centers->inverse_scale;
    real *moments = l->pulled; /* which is no longer needed */
    if (!l->d_rows && !l->out.d_log_scale) return;
    if (l->d_rows) read_sums(&l->row_moments, count, moments);
    for (ptrdiff_t i = 0; i < count; i++) {
        const real *x = l->rows->scaled + i * l->rows->stride;
        const real sum = is_radial(l->centers) ? 2 * sum_lanes(load(l->row_sums + i * LANES)) : 0;
        const real weighted = l->u[i] * sum;
        /* A row that is too far to be scaled has no terms here. */
        for (ptrdiff_t f = 0; weighted != 0 && l->out.d_log_scale && f < d; f++)
            l->d_log_scale[f] -= weighted * x[f] * x[f];
        for (ptrdiff_t f = 0; l->d_rows && f < d; f++)
            l->d_rows[i * d + f] +=
                l->u[i] * inverse[f] * (moments[i * d + f] + (sum != 0 ? sum * x[f] : 0));
        for (ptrdiff_t f = 0; l->d_rows && l->block_direct && f < d; f++)
            l->d_rows[i * d + f] -= (is_radial(l->centers) ? 2 : 1) * inverse[f] *
                                    sum_lanes(load(l->row_direct + (f * count + i) * LANES));
    }
}

static void end_leaf(leaf_sums *l)
{
    const ptrdiff_t d = l->centers->d;
    const real *inverse = l->centers->inverse_scale;
    const real *scaled = (const real *)l->centers->scaled + l->start * d;
    const int radial = is_radial(l->centers);
    for (ptrdiff_t j = 0; moves_centers(l) && j < l->n; j += WIDTH) {
        real *panel = l->moments + j * d;
        for (ptrdiff_t f = 0; f < d; f++) {
            vec stretch = splat(0);
            EACH_VECTOR(v) {
                const ptrdiff_t at = f * WIDTH + v * LANES;
                const vec w = load(l->w + j + v * LANES) * l->factor;
                vec moment = load(panel + at) * w, z = load(scaled + j * d + at), gradient = moment;
                if (radial) { /* here z holds -2 times the centre */
                    vec pull = z * (load(l->column_sums + j + v * LANES) * w);
                    gradient = -pull - 2 * moment;
                    stretch -= z * (0.5 * pull + 2 * moment);
                } else {
                    stretch -= 2 * z * moment;
                }
                if (l->any_direct) gradient += load(l->direct + j * d + at);
                store(panel + at, gradient * inverse[f]);
            }
            l->d_log_scale[f] += sum_lanes(stretch);
        }
        for (ptrdiff_t lane = 0; l->out.d_centers && lane < smaller(WIDTH, l->n - j); lane++)
            for (ptrdiff_t f = 0; f < d; f++)
                l->out.d_centers[(j + lane) * d + f] = panel[f * WIDTH + lane];
    }
    if (l->out.d_log_scale) memcpy(l->out.d_log_scale, l->d_log_scale, (size_t)d * sizeof(real));
}

#endif
