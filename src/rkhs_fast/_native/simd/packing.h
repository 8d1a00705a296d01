/* Centres, rows and weights, laid out as the tile wants them. */
#ifndef RK_PACKING_H
#define RK_PACKING_H

#include "origins.h"

#define MAX_ROWS 96 /* rows in a block */

static int prepare_centers(rk_centers *centers, const double *scale, const void *Z)
{
    const ptrdiff_t d = centers->d, padded = round_up(centers->n, WIDTH), most = most_origins(centers);
    real *inverse, *shift, *raw, *scaled, *norms, *bridges;
    centers->memory = allocate(
        6, (real **const[]){&inverse, &shift, &raw, &scaled, &norms, &bridges},
        (ptrdiff_t[]){d, most * d, padded * d, padded * d, padded, most > 1 ? padded * 2 * most : 0});
    if (!centers->memory) return -1;
    centers->inverse_scale = inverse, centers->shift = shift, centers->bridges = bridges;
    centers->raw = raw, centers->scaled = scaled, centers->norms = norms;
    for (ptrdiff_t k = 0; k < d; k++) inverse[k] = (real)fmin(1 / scale[k], REAL_MAX);
    choose_origins(centers, Z);
    return 0;
}

/* Whether any of the panel's centres from j on is measured from another origin than the first. */
static int is_displaced(const rk_centers *centers, ptrdiff_t j)
{
    const real *first = (const real *)centers->bridges + j * 2 * centers->origins;
    return centers->origins > 1 && !all_greater(first, splat(0));
}

static void fill_panel(const rk_centers *centers, ptrdiff_t j, const real *Z)
{
    const ptrdiff_t d = centers->d;
    const real *inverse = centers->inverse_scale, *shift = centers->shift;
    const real factor = is_radial(centers) ? -2 : 1, *z[WIDTH], *own[WIDTH];
    real *raw = (real *)centers->raw + j * d, *scaled = (real *)centers->scaled + j * d;
    double sums[WIDTH] = {0};
    for (int lane = 0; lane < WIDTH; lane++) {
        z[lane] = Z + smaller(j + lane, centers->n - 1) * d; /* the last fills the lanes left over */
        if (centers->origins == 1) continue;
        real *bridge = (real *)centers->bridges + j * 2 * centers->origins + lane;
        own[lane] = origin_at(centers, center_bridge(centers, z[lane], bridge));
    }
    const int displaced = is_displaced(centers, j);
    for (ptrdiff_t from = 0; from < d; from += 4 * LINE) {
        const ptrdiff_t to = smaller(from + 4 * LINE, d);
        for (int lane = 0; lane < WIDTH; lane++)
            for (ptrdiff_t k = from; k < to; k++) raw[k * WIDTH + lane] = z[lane][k];
        for (int lane = 0; displaced && lane < WIDTH; lane++)
            for (ptrdiff_t k = from; k < to; k++) scaled[k * WIDTH + lane] = own[lane][k];
        for (ptrdiff_t k = from; k < to; k++) {
            real moved[WIDTH];
            EACH_VECTOR(v) {
                const ptrdiff_t at = k * WIDTH + v * LANES;
                vec x = (load(raw + at) - (displaced ? load(scaled + at) : splat(shift[k]))) * inverse[k];
                store(moved + v * LANES, x), store(scaled + at, x * factor);
            }
            for (int lane = 0; lane < WIDTH; lane++) sums[lane] += (double)moved[lane] * moved[lane];
        }
    }
    for (int lane = 0; lane < WIDTH; lane++) ((real *)centers->norms)[j + lane] = (real)sums[lane];
}

static void fill_centers(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *Z)
{
    for (ptrdiff_t j = start; j < stop; j += WIDTH) fill_panel(centers, j, Z);
}

static int pack_centers(rk_centers *centers, const double *scale, const void *Z)
{
    if (prepare_centers(centers, scale, Z)) return -1;
    fill_centers(centers, 0, centers->n, Z);
    return 0;
}

/* Up to MAX_ROWS rows of X. */
typedef struct {
    const real *raw;
    real *scaled; /* (x - shift) / scale, `stride` apart */
    ptrdiff_t count, stride;
    real norms[MAX_ROWS];
    real limits[MAX_ROWS];   /* a squared distance up to this is recomputed from differences */
    char delicate[MAX_ROWS]; /* whether that changes more than the last bits */
    int displaced;           /* whether any is measured from another origin than the first */
    real bridges[MAX_ROWS][2 * MAX_ORIGINS];
} row_block;

/* An odd number of cache lines, so that a column of the block spreads over all cache sets. */
static ptrdiff_t row_stride(ptrdiff_t d) { return d <= LINE ? d : round_up(d, LINE) | LINE; }

static void pack_rows(const rk_centers *centers, const real *X, ptrdiff_t count, row_block *rows)
{
    const ptrdiff_t d = centers->d;
    const real *inverse = centers->inverse_scale;
    const double error = rounding(centers);
    const real top = (real)flat_top(&centers->profile);
    const real harmful = (real)(error / TOLERANCE), coincident = (real)(8 * error);
    rows->raw = X, rows->count = count, rows->stride = row_stride(d), rows->displaced = 0;
    for (ptrdiff_t i = 0; i < count; i++, X += d) {
        const ptrdiff_t own = centers->origins > 1 ? row_bridge(centers, X, rows->bridges[i]) : 0;
        const real *shift = origin_at(centers, own);
        rows->displaced |= own > 0;
        real *scaled = rows->scaled + i * rows->stride;
        vec squares = splat(0);
        ptrdiff_t k = 0;
        for (; k + LANES <= d; k += LANES) {
            vec x = (load(X + k) - load(shift + k)) * load(inverse + k);
            store(scaled + k, x);
            squares += x * x;
        }
        real norm = sum_lanes(squares);
        for (; k < d; k++) {
            scaled[k] = (X[k] - shift[k]) * inverse[k];
            norm += scaled[k] * scaled[k];
        }
        /* Near the top of the range, |x|^2 + |z|^2 can overflow for a z close to x. */
        real limit = norm < REAL_MAX / 16 ? harmful * norm - top : (real)INFINITY;
        rows->norms[i] = norm;
        rows->delicate[i] = !(limit < 0);
        /* Equal points are always recomputed, so that they give phi(0) exactly. */
        rows->limits[i] = limit > coincident * norm ? limit : coincident * norm;
    }
}

/* W (n x k) as panels [panel][output][lane], padded with zeros. */
static void pack_by_center(const real *W, ptrdiff_t n, ptrdiff_t k, real *packed)
{
    for (ptrdiff_t j = 0; j < n; j += WIDTH)
        for (ptrdiff_t o = 0; o < k; o++, packed += WIDTH)
            for (int lane = 0; lane < WIDTH; lane++)
                packed[lane] = j + lane < n ? W[(j + lane) * k + o] : 0;
}

static void unpack_by_center(const real *packed, ptrdiff_t n, ptrdiff_t k, real *W)
{
    for (ptrdiff_t j = 0; j < n; j++)
        for (ptrdiff_t o = 0; o < k; o++) W[j * k + o] = packed[(j / WIDTH * k + o) * WIDTH + j % WIDTH];
}

/* W (n x k) as panels [group of outputs][centre][lane], padded with zeros. */
static void pack_by_output(const real *W, ptrdiff_t n, ptrdiff_t k, real *packed)
{
    for (ptrdiff_t o = 0; o < k; o += WIDTH)
        for (ptrdiff_t j = 0; j < n; j++, packed += WIDTH)
            for (int lane = 0; lane < WIDTH; lane++)
                packed[lane] = o + lane < k ? W[j * k + o + lane] : 0;
}

#endif
