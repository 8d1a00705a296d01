/* Centres, rows and weights, laid out as the tile wants them. */
#ifndef RK_PACKING_H
#define RK_PACKING_H

#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "profiles.h"
#include "tile.h"

#define LINE ((ptrdiff_t)(64 / sizeof(real))) /* elements in a cache line */
#define MAX_ROWS 96                           /* rows in a block */

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t unit) { return (a + unit - 1) / unit * unit; }

/* AddressSanitizer would not see one array of an allocation overrun the next without a gap. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GAP LINE
#define FORBID(values, count) ASAN_POISON_MEMORY_REGION(values, (size_t)(count) * sizeof(real))
#else
#define GAP 0
#define FORBID(values, count) ((void)0)
#endif

/* One allocation cut into `count` arrays that each start on a cache line. Returns what to free. */
static void *allocate(int count, real **const arrays[], const ptrdiff_t sizes[])
{
    ptrdiff_t total = LINE;
    for (int i = 0; i < count; i++) total += round_up(sizes[i], LINE) + GAP;
    char *memory = malloc((size_t)total * sizeof(real));
    if (!memory) return NULL;
#ifdef MADV_HUGEPAGE /* faulting in small pages would take longer than packing does */
    if ((size_t)total * sizeof(real) >= (4u << 20))
        madvise(memory - (uintptr_t)memory % 4096, (size_t)total * sizeof(real), MADV_HUGEPAGE);
#endif
    real *next = (real *)(memory + (-(uintptr_t)memory & 63));
    for (int i = 0; i < count; i++) {
        *arrays[i] = next;
        next += round_up(sizes[i], LINE) + GAP;
        FORBID(*arrays[i] + sizes[i], next - *arrays[i] - sizes[i]);
    }
    return memory;
}

static void clear(real *values, ptrdiff_t count) { memset(values, 0, (size_t)count * sizeof(real)); }

static int is_radial(const rk_centers *centers)
{
    return centers->profile.kind != RK_LAPLACIAN_L1 && centers->profile.kind != RK_POLYNOMIAL;
}

/* The median of a few evenly spaced values: one far centre must not move the origin. */
static real rough_median(const real *values, ptrdiff_t count, ptrdiff_t stride)
{
    enum { SAMPLE = 15 };
    real sorted[SAMPLE];
    ptrdiff_t size = smaller(count, count < 256 ? 5 : SAMPLE);
    for (ptrdiff_t i = 0; i < size; i++) {
        real value = values[(2 * i + 1) * count / (2 * size) * stride];
        ptrdiff_t at = i;
        for (; at > 0 && sorted[at - 1] > value; at--) sorted[at] = sorted[at - 1];
        sorted[at] = value;
    }
    return size > 0 ? sorted[size / 2] : 0;
}

static int pack_centers(rk_centers *centers, const double *scale, const void *Z)
{
    const ptrdiff_t n = centers->n, d = centers->d, padded = round_up(n, WIDTH);
    const int radial = is_radial(centers);
    real *inverse, *shift, *raw, *scaled, *norms;
    centers->memory = allocate(5, (real **const[]){&inverse, &shift, &raw, &scaled, &norms},
                               (ptrdiff_t[]){d, d, padded * d, padded * d, padded});
    if (!centers->memory) return -1;
    centers->inverse_scale = inverse, centers->shift = shift;
    centers->raw = raw, centers->scaled = scaled, centers->norms = norms;

    for (ptrdiff_t k = 0; k < d; k++) {
        inverse[k] = (real)fmin(1 / scale[k], REAL_MAX);
        shift[k] = radial ? rough_median((const real *)Z + k, n, d) : 0;
    }
    const real factor = radial ? -2 : 1;
    for (ptrdiff_t j = 0; j < padded; j += WIDTH, raw += WIDTH * d, scaled += WIDTH * d) {
        double sums[WIDTH] = {0};
        for (ptrdiff_t from = 0; from < d; from += DEPTH)
            for (int lane = 0; lane < WIDTH; lane++) {
                /* The last centre fills the lanes left over. */
                const real *z = (const real *)Z + smaller(j + lane, n - 1) * d;
                for (ptrdiff_t k = from; k < smaller(from + DEPTH, d); k++)
                    raw[k * WIDTH + lane] = z[k];
            }
        for (ptrdiff_t k = 0; k < d; k++)
            for (int lane = 0; lane < WIDTH; lane++) {
                real z = (raw[k * WIDTH + lane] - shift[k]) * inverse[k];
                scaled[k * WIDTH + lane] = factor * z;
                sums[lane] += (double)z * z;
            }
        for (int lane = 0; lane < WIDTH; lane++) norms[j + lane] = (real)sums[lane];
    }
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
} row_block;

/* An odd number of cache lines, so that a column of the block spreads over all cache sets. */
static ptrdiff_t row_stride(ptrdiff_t d) { return d <= LINE ? d : round_up(d, LINE) | LINE; }

/* t = |x|^2 + |z|^2 - 2 x.z is off by about `error` |x|^2 wherever t is small enough to suffer,
 * and the kernel by that over flat_top + t. The limit keeps the ratio within TOLERANCE. */
#define TOLERANCE BY_PRECISION(5e-6, 2e-13)

static void pack_rows(const rk_centers *centers, const real *X, ptrdiff_t count, row_block *rows)
{
    const ptrdiff_t d = centers->d;
    const real *shift = centers->shift, *inverse = centers->inverse_scale;
    const double error = ROUNDOFF * (double)(8 + smaller(d, DEPTH) / 2 + d / DEPTH);
    const real top = (real)flat_top(&centers->profile);
    const real harmful = (real)(error / TOLERANCE), coincident = (real)(8 * error);
    rows->raw = X, rows->count = count, rows->stride = row_stride(d);
    for (ptrdiff_t i = 0; i < count; i++, X += d) {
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

/* W (n x k) as panels [group of outputs][centre][lane], padded with zeros. */
static void pack_by_output(const real *W, ptrdiff_t n, ptrdiff_t k, real *packed)
{
    for (ptrdiff_t o = 0; o < k; o += WIDTH)
        for (ptrdiff_t j = 0; j < n; j++, packed += WIDTH)
            for (int lane = 0; lane < WIDTH; lane++)
                packed[lane] = o + lane < k ? W[j * k + o + lane] : 0;
}

#endif
