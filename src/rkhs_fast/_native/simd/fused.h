/* The fused pass: a block of K is computed once, gives the predictions, and is still in cache
 * when the loss's slopes T come back for the gradients.
 *
 * With G = (T W') * phi'(t), entry by entry, dE/dz_j = sum_i G_ij dt_ij/dz_j. For a radial kernel
 * that is 2 (z_j sum_i G_ij - sum_i G_ij x_i), a matrix product, unless it would cancel.
 * With one output G_ij = T_i phi'_ij w_j is not formed: T scales the rows, and w the results. */
#ifndef RK_FUSED_H
#define RK_FUSED_H

#include "forward.h"

typedef struct {
    const rk_centers *centers;
    ptrdiff_t start, n, k;
    int moving, scaling; /* whether G is needed, and whether for the length scale */
    int any_direct;
    real factor; /* phi' over the slopes that are read: a Gaussian's are its values */
    row_block rows;
    real *K, *slopes;   /* the block: [panel][row][lane]; a Gaussian's slopes are not stored */
    real *delicate;     /* per panel: what `arguments` returned */
    real *T, *G;        /* rows x k, and one panel of G */
    real *pulled;       /* with one output: T_i x_i, laid out as the scaled rows are */
    real *weights;      /* [panel][output][lane] */
    real *d_weights;    /* the same layout */
    real *moments;      /* [panel][feature][lane]: sum_i G_ij x_i */
    real *direct;       /* the same layout: sum_i G_ij dt_ij/dz_j from direct differences */
    real *column_sums;  /* sum_i G_ij over the terms in `moments` */
    real *row_sums;     /* a vector per row: sum_j G_ij over the same terms */
    real *d_log_scale;
} pass;

/* sum = the sum over the rows of a panel, each times its T, or times 1 if T is NULL */
INLINE void sum_rows(const real *panel, ptrdiff_t count, const real *T, vec sum[TILE_VECTORS])
{
    EACH_VECTOR(v) sum[v] = splat(0);
    for (ptrdiff_t i = 0; i < count; i++)
        EACH_VECTOR(v) sum[v] += load(panel + i * WIDTH + v * LANES) * (T ? T[i] : 1);
}

static void form_G(pass *p, ptrdiff_t j, const real *slopes)
{
    const ptrdiff_t count = p->rows.count, k = p->k;
    const real factor = p->factor;
    real *G = p->G;
    multiply((strided){p->T, k, 1}, count, p->weights + j * k, k, FROM_ZERO, G);
    for (ptrdiff_t at = 0; at < count * WIDTH; at += LANES)
        store(G + at, load(G + at) * load(slopes + at) * factor);
}

static void add_moments(pass *p, ptrdiff_t j)
{
    const ptrdiff_t d = p->centers->d, count = p->rows.count;
    const real *G = p->G;
    vec sum[TILE_VECTORS];
    multiply((strided){p->rows.scaled, 1, p->rows.stride}, d, G, count, FROM_C, p->moments + j * d);
    sum_rows(G, count, NULL, sum);
    EACH_VECTOR(v) add_to(p->column_sums + j + v * LANES, sum[v]);
    for (ptrdiff_t i = 0; p->scaling && i < count; i++) {
        vec along = load(p->row_sums + i * LANES);
        EACH_VECTOR(v) along += load(G + i * WIDTH + v * LANES);
        store(p->row_sums + i * LANES, along);
    }
}

/* The same for one output, but `moments` and `column_sums` lack their weights until the end. */
static void add_moments_of_one(pass *p, ptrdiff_t j, const real *K, const real *slopes)
{
    const ptrdiff_t d = p->centers->d, count = p->rows.count;
    vec sum[TILE_VECTORS], w[TILE_VECTORS];
    multiply((strided){p->pulled, 1, p->rows.stride}, d, slopes, count, FROM_C, p->moments + j * d);
    sum_rows(K, count, p->T, sum);
    EACH_VECTOR(v) add_to(p->d_weights + j + v * LANES, sum[v]);
    if (slopes != K) sum_rows(slopes, count, p->T, sum);
    EACH_VECTOR(v) add_to(p->column_sums + j + v * LANES, sum[v]);
    EACH_VECTOR(v) w[v] = load(p->weights + j + v * LANES) * p->factor;
    for (ptrdiff_t i = 0; p->scaling && i < count; i++) {
        vec along = splat(0);
        EACH_VECTOR(v) along += load(slopes + i * WIDTH + v * LANES) * w[v];
        add_to(p->row_sums + i * LANES, along * p->T[i]);
    }
}

static void weigh_moments_of_one(pass *p)
{
    const ptrdiff_t d = p->centers->d;
    for (ptrdiff_t j = 0; j < p->n; j += WIDTH) EACH_VECTOR(v) {
        const vec w = load(p->weights + j + v * LANES) * p->factor;
        real *sum = p->column_sums + j + v * LANES, *moment = p->moments + j * d + v * LANES;
        store(sum, load(sum) * w);
        for (ptrdiff_t f = 0; f < d; f++, moment += WIDTH) store(moment, load(moment) * w);
    }
}

/* With u = (z - x) / scale, dt/dz is sign(u) or 2 u, and dt/dlog(scale) is -u times that. */
INLINE void add_direct(pass *p, ptrdiff_t j, const int l1)
{
    const ptrdiff_t d = p->centers->d;
    const real *panel = (const real *)p->centers->raw + (p->start + j) * d;
    const real *inverse = p->centers->inverse_scale, factor = l1 ? 1 : 2;
    const vec zero = splat(0);
    if (!p->any_direct) clear(p->direct, round_up(p->n, WIDTH) * d);
    p->any_direct = 1;
    for (ptrdiff_t k = 0; k < d; k++) {
        vec first[TILE_VECTORS], second[TILE_VECTORS];
        EACH_VECTOR(v) first[v] = second[v] = zero;
        for (ptrdiff_t i = 0; i < p->rows.count; i++) EACH_VECTOR(v) {
            vec u = (load(panel + k * WIDTH + v * LANES) - p->rows.raw[i * d + k]) * inverse[k];
            vec g = load(p->G + i * WIDTH + v * LANES);
            vec term = l1 ? if_greater(u, zero, g, if_greater(zero, u, -g, zero)) : g * u;
            first[v] += term;
            second[v] += term * u;
        }
        vec total = zero;
        EACH_VECTOR(v) {
            add_to(p->direct + j * d + k * WIDTH + v * LANES, first[v] * factor);
            total += second[v];
        }
        p->d_log_scale[k] -= factor * sum_lanes(total);
    }
}

static void backward(pass *p)
{
    const ptrdiff_t count = p->rows.count, d = p->centers->d;
    const ptrdiff_t k = p->k, stride = p->rows.stride;
    clear(p->row_sums, count * LANES);
    for (ptrdiff_t i = 0; p->moving && k == 1 && i < count; i++)
        for (ptrdiff_t f = 0; f < d; f++)
            p->pulled[i * stride + f] = p->T[i] * p->rows.scaled[i * stride + f];
    for (ptrdiff_t j = 0; j < p->n; j += WIDTH) {
        const real *K = p->K + j * count, *slopes = p->slopes ? p->slopes + j * count : K;
        const int direct = p->delicate[j / WIDTH] != 0;
        if (p->moving && k == 1 && !direct) {
            add_moments_of_one(p, j, K, slopes);
            continue;
        }
        multiply((strided){p->T, 1, k}, k, K, count, FROM_C, p->d_weights + j * k);
        if (!p->moving) continue;
        form_G(p, j, slopes);
        if (p->centers->profile.kind == RK_LAPLACIAN_L1) add_direct(p, j, 1);
        else if (direct) add_direct(p, j, 0);
        else add_moments(p, j);
    }
    for (ptrdiff_t i = 0; p->scaling && is_radial(p->centers) && i < count; i++) {
        const real *x = p->rows.scaled + i * stride;
        const real sum = sum_lanes(load(p->row_sums + i * LANES));
        for (ptrdiff_t f = 0; f < d; f++) p->d_log_scale[f] -= 2 * sum * x[f] * x[f];
    }
}

static void write_gradients(pass *p, const rk_gradients *out)
{
    const ptrdiff_t d = p->centers->d, k = p->k;
    const real *inverse = p->centers->inverse_scale;
    const real *scaled = (const real *)p->centers->scaled + p->start * d;
    const int radial = is_radial(p->centers);
    for (ptrdiff_t j = 0; out->d_weights && j < p->n; j++)
        for (ptrdiff_t o = 0; o < k; o++)
            out->d_weights[j * k + o] = p->d_weights[(j / WIDTH * k + o) * WIDTH + j % WIDTH];
    if (p->moving && k == 1) weigh_moments_of_one(p);
    for (ptrdiff_t j = 0; p->moving && j < p->n; j += WIDTH) {
        real *panel = p->moments + j * d;
        for (ptrdiff_t f = 0; f < d; f++) {
            vec stretch = splat(0);
            EACH_VECTOR(v) {
                const ptrdiff_t at = f * WIDTH + v * LANES;
                vec moment = load(panel + at), z = load(scaled + j * d + at), gradient = moment;
                if (radial) { /* here z holds -2 times the centre */
                    vec pull = z * load(p->column_sums + j + v * LANES);
                    gradient = -pull - 2 * moment;
                    stretch -= z * (0.5 * pull + 2 * moment);
                } else {
                    stretch -= 2 * z * moment;
                }
                if (p->any_direct) gradient += load(p->direct + j * d + at);
                store(panel + at, gradient * inverse[f]);
            }
            p->d_log_scale[f] += sum_lanes(stretch);
        }
        for (ptrdiff_t lane = 0; out->d_centers && lane < smaller(WIDTH, p->n - j); lane++)
            for (ptrdiff_t f = 0; f < d; f++)
                out->d_centers[(j + lane) * d + f] = panel[f * WIDTH + lane];
    }
    if (out->d_log_scale) memcpy(out->d_log_scale, p->d_log_scale, (size_t)d * sizeof(real));
}

/* As many rows as keep the block of K in the second-level cache; with many features, as many
 * as possible, since every block then has to read all the centres from further away. */
static ptrdiff_t block_height(ptrdiff_t n, ptrdiff_t d)
{
    if (d > 64) return MAX_ROWS;
    return n <= 1024 ? MAX_ROWS / 2 : n <= 4096 ? MAX_ROWS / 4 : MAX_ROWS / 8;
}

static int fused(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const double *X,
                 ptrdiff_t m, const double *W, ptrdiff_t k, rk_slopes to_slopes, void *context,
                 const rk_gradients *out)
{
    const ptrdiff_t d = centers->d, n = stop - start, padded = round_up(n, WIDTH);
    const ptrdiff_t height = smaller(m, block_height(n, d));
    pass p = {.centers = centers, .start = start, .n = n, .k = k};
    p.scaling = out->d_log_scale != NULL;
    p.moving = p.scaling || out->d_centers;
    const int keep = p.moving || out->d_weights;
    const int keep_slopes = p.moving && centers->profile.kind != RK_GAUSSIAN;
    const ptrdiff_t gradient_size = p.moving ? padded * d : 0;
    const ptrdiff_t pulled_size = p.moving && k == 1 ? height * row_stride(d) : 0;
    accumulator f = new_accumulator(n, k);
    void *memory = allocate(
        16,
        (real **const[]){&p.rows.scaled, &p.K, &p.slopes, &p.delicate, &p.T, &p.G, &p.weights,
                         &p.d_weights, &p.moments, &p.direct, &p.column_sums, &p.row_sums,
                         &p.d_log_scale, &p.pulled, &f.weights, &f.sums},
        (ptrdiff_t[]){height * row_stride(d), keep ? height * padded : 0,
                      keep_slopes ? height * padded : 0, padded / WIDTH, height * k, height * WIDTH,
                      padded * k, padded * k, gradient_size, gradient_size, padded, height * LANES,
                      d, pulled_size, weights_size(&f), sums_size(&f, height)});
    if (!memory) return -1;
    if (!keep_slopes) p.slopes = NULL;
    p.factor = keep_slopes ? 1 : -0.5;
    unsigned mode = rk_flush_subnormals();
    set_weights(&f, W);
    if (p.moving) pack_by_center(W, n, k, p.weights);
    else clear(p.weights, padded * k);
    clear(p.d_weights, padded * k), clear(p.moments, gradient_size);
    clear(p.column_sums, padded), clear(p.d_log_scale, d);

    for (ptrdiff_t i = 0; i < m; i += height) {
        const ptrdiff_t count = smaller(height, m - i);
        pack_rows(centers, X + i * d, count, &p.rows);
        clear(f.sums, sums_size(&f, count));
        for (ptrdiff_t j = 0; j < n; j += WIDTH) {
            real *K = keep ? p.K + j * count : p.G;
            p.delicate[j / WIDTH] = arguments(centers, &p.rows, start + j, p.G);
            sweep_profile(&centers->profile, p.G, count, K, WIDTH,
                          p.slopes ? p.slopes + j * count : NULL);
            accumulate(&f, K, count, j);
        }
        read_sums(&f, count, p.T);
        to_slopes(context, i, count, p.T);
        if (keep) backward(&p);
    }
    write_gradients(&p, out);
    rk_restore_subnormals(mode);
    free(memory);
    return 0;
}

#endif
