/* Kernel values and their products with weights, a block of rows by a panel at a time. */
#ifndef RK_FORWARD_H
#define RK_FORWARD_H

#include "packing.h"
#include "subnormals.h"

/* Distances from one row to a panel by direct differences: L1 or squared Euclidean. */
INLINE void differences(const rk_centers *centers, const real *x, const real *panel, const int l1,
                        vec total[TILE_VECTORS])
{
    const real *inverse = centers->inverse_scale;
    EACH_VECTOR(v) total[v] = splat(0);
    for (ptrdiff_t from = 0; from < centers->d; from += DEPTH) {
        vec sum[TILE_VECTORS];
        EACH_VECTOR(v) sum[v] = splat(0);
        for (ptrdiff_t k = from; k < smaller(from + DEPTH, centers->d); k++) EACH_VECTOR(v) {
            vec gap = load(panel + k * WIDTH + v * LANES) - x[k];
            sum[v] += l1 ? v_abs(gap) * inverse[k] : (gap * inverse[k]) * (gap * inverse[k]);
        }
        EACH_VECTOR(v) total[v] += sum[v];
    }
}

/* The profile's arguments t (rows x WIDTH) for the panel that starts at centre j.
 * Returns whether a gradient over them must use direct differences too. */
static int arguments(const rk_centers *centers, const row_block *rows, ptrdiff_t j, real *t)
{
    const ptrdiff_t d = centers->d;
    const real *raw = (const real *)centers->raw + j * d;
    const real *scaled = (const real *)centers->scaled + j * d;
    const strided X = {rows->scaled, rows->stride, 1};
    vec direct[TILE_VECTORS];
    if (centers->profile.kind == RK_POLYNOMIAL) {
        multiply(X, rows->count, scaled, d, FROM_ZERO, t);
        return 0;
    }
    if (centers->profile.kind == RK_LAPLACIAN_L1) {
        for (ptrdiff_t i = 0; i < rows->count; i++, t += WIDTH) {
            differences(centers, rows->raw + i * d, raw, 1, direct);
            EACH_VECTOR(v) store(t + v * LANES, direct[v]);
        }
        return 1;
    }
    int delicate = 0;
    multiply(X, rows->count, scaled, d, (origin){0, rows->norms, (const real *)centers->norms + j}, t);
    for (ptrdiff_t i = 0; i < rows->count; i++, t += WIDTH) {
        vec limit = splat(rows->limits[i]);
        if (all_greater(t, limit)) continue;
        delicate |= rows->delicate[i];
        differences(centers, rows->raw + i * d, raw, 0, direct);
        EACH_VECTOR(v) {
            vec quick = load(t + v * LANES);
            store(t + v * LANES, if_greater(quick, limit, quick, direct[v]));
        }
    }
    return delicate;
}

/* The sums of K W for one block of rows. With few outputs the lanes run over centres and are
 * added at the end; with many they run over outputs. */
typedef struct {
    ptrdiff_t n, k;
    int many;
    real *weights, *sums;
} accumulator;

static accumulator new_accumulator(ptrdiff_t n, ptrdiff_t k)
{
    return (accumulator){n, k, 2 * k >= WIDTH, NULL, NULL};
}

static ptrdiff_t weights_size(const accumulator *f)
{
    return f->many ? f->n * round_up(f->k, WIDTH) : round_up(f->n, WIDTH) * f->k;
}

static ptrdiff_t sums_size(const accumulator *f, ptrdiff_t rows)
{
    return rows * (f->many ? round_up(f->k, WIDTH) : f->k * LANES);
}

static void set_weights(accumulator *f, const real *W)
{
    (f->many ? pack_by_output : pack_by_center)(W, f->n, f->k, f->weights);
}

/* Adds the panel K, whose first centre has weights in row j of W. */
static void accumulate(accumulator *f, const real *K, ptrdiff_t rows, ptrdiff_t j)
{
    if (f->many) {
        for (ptrdiff_t o = 0; o < f->k; o += WIDTH)
            multiply((strided){K, WIDTH, 1}, rows, f->weights + o * f->n + j * WIDTH,
                     smaller(WIDTH, f->n - j), FROM_C, f->sums + o * rows);
        return;
    }
    real *sums = f->sums;
    for (ptrdiff_t o = 0; o < f->k; o++) {
        vec w[TILE_VECTORS];
        EACH_VECTOR(v) w[v] = load(f->weights + j * f->k + o * WIDTH + v * LANES);
        for (ptrdiff_t i = 0; i < rows; i++, sums += LANES) {
            vec sum = load(sums);
            EACH_VECTOR(v) sum += load(K + i * WIDTH + v * LANES) * w[v];
            store(sums, sum);
        }
    }
}

static void read_sums(const accumulator *f, ptrdiff_t rows, real *out)
{
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t o = 0; o < f->k; o++)
            out[i * f->k + o] = f->many ? f->sums[(o / WIDTH * rows + i) * WIDTH + o % WIDTH]
                                        : sum_lanes(load(f->sums + (o * rows + i) * LANES));
}

static int gram(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                ptrdiff_t m, void *out, ptrdiff_t stride)
{
    /* With few features the writes dominate, and they go fastest along a few rows. */
    const ptrdiff_t d = centers->d, height = smaller(m, d <= 32 ? 12 : d <= 128 ? 24 : MAX_ROWS);
    row_block rows;
    real *t;
    void *memory = allocate(2, (real **const[]){&rows.scaled, &t},
                            (ptrdiff_t[]){height * row_stride(d), height * WIDTH});
    if (!memory) return -1;
    unsigned mode = rk_flush_subnormals();
    for (ptrdiff_t i = 0; i < m; i += height) {
        pack_rows(centers, (const real *)X + i * d, smaller(height, m - i), &rows);
        for (ptrdiff_t j = start; j < stop; j += WIDTH) {
            real *to = (real *)out + i * stride + (j - start);
            arguments(centers, &rows, j, t);
            if (j + WIDTH <= stop) {
                sweep_profile(&centers->profile, t, rows.count, to, stride, NULL);
                continue;
            }
            sweep_profile(&centers->profile, t, rows.count, t, WIDTH, NULL);
            for (ptrdiff_t r = 0; r < rows.count; r++)
                memcpy(to + r * stride, t + r * WIDTH, (size_t)(stop - j) * sizeof(real));
        }
    }
    rk_restore_subnormals(mode);
    free(memory);
    return 0;
}

static int product(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                   ptrdiff_t m, const void *W, ptrdiff_t k, void *out)
{
    const ptrdiff_t d = centers->d, height = smaller(m, d <= 128 ? MAX_ROWS / 2 : MAX_ROWS);
    accumulator f = new_accumulator(stop - start, k);
    row_block rows;
    real *t;
    void *memory = allocate(
        4, (real **const[]){&rows.scaled, &t, &f.weights, &f.sums},
        (ptrdiff_t[]){height * row_stride(d), height * WIDTH, weights_size(&f), sums_size(&f, height)});
    if (!memory) return -1;
    unsigned mode = rk_flush_subnormals();
    set_weights(&f, W);
    for (ptrdiff_t i = 0; i < m; i += height) {
        pack_rows(centers, (const real *)X + i * d, smaller(height, m - i), &rows);
        clear(f.sums, sums_size(&f, rows.count));
        for (ptrdiff_t j = start; j < stop; j += WIDTH) {
            arguments(centers, &rows, j, t);
            sweep_profile(&centers->profile, t, rows.count, t, WIDTH, NULL);
            accumulate(&f, t, rows.count, j - start);
        }
        read_sums(&f, rows.count, (real *)out + i * k);
    }
    rk_restore_subnormals(mode);
    free(memory);
    return 0;
}

static void apply(const rk_profile *profile, void *t, ptrdiff_t count)
{
    const ptrdiff_t rows = count / WIDTH;
    const size_t rest = (size_t)(count % WIDTH) * sizeof(real);
    real tail[WIDTH] = {0};
    unsigned mode = rk_flush_subnormals();
    sweep_profile(profile, t, rows, t, WIDTH, NULL);
    memcpy(tail, (real *)t + rows * WIDTH, rest);
    sweep_profile(profile, tail, 1, tail, WIDTH, NULL);
    memcpy((real *)t + rows * WIDTH, tail, rest);
    rk_restore_subnormals(mode);
}

#endif
