/* The points from which rows and centres are measured, so that |x|^2 + |z|^2 - 2 x.z keeps its
 * digits. Usually there is one, a median of the centres. Each distant cluster gets its own.
 *
 * With x' = x - a and z' = z - b, for the origins a and b that are nearest to x and to z,
 *     |x - z|^2 = |x - b|^2 + (|z - a|^2 - |a - b|^2) - 2 x'.z'.
 * The first two terms are the product of two short vectors, the row's and the centre's bridges. */
#ifndef RK_ORIGINS_H
#define RK_ORIGINS_H

#include "profiles.h"
#include "scratch.h"
#include "tile.h"

#define MAX_ORIGINS 8
/* With fewer features or centres, direct differences cost less than further origins do. */
#define CLUSTER_FEATURES 24
#define CLUSTER_CENTERS 96

static int is_radial(const rk_centers *centers)
{
    return centers->profile.kind != RK_LAPLACIAN_L1 && centers->profile.kind != RK_POLYNOMIAL;
}

static ptrdiff_t most_origins(const rk_centers *centers)
{
    const int large = centers->d >= CLUSTER_FEATURES && centers->n >= CLUSTER_CENTERS;
    return large && is_radial(centers) ? MAX_ORIGINS : 1;
}

/* t = |x|^2 + |z|^2 - 2 x.z is off by about `rounding` |x|^2 wherever t is small enough to suffer,
 * and the kernel by that over flat_top + t. Pairs that would miss TOLERANCE are recomputed. */
#define TOLERANCE BY_PRECISION(5e-6, 2e-13)

static double rounding(const rk_centers *centers)
{
    const ptrdiff_t terms = 8 + smaller(centers->d, DEPTH) / 2 + centers->d / DEPTH;
    return ROUNDOFF * (double)(centers->origins > 1 ? 2 * terms : terms);
}

/* |(x - z) / scale|^2 */
static real apart(const rk_centers *centers, const real *x, const real *z)
{
    const real *inverse = centers->inverse_scale;
    vec squares = splat(0);
    ptrdiff_t k = 0;
    for (; k + LANES <= centers->d; k += LANES) {
        vec gap = (load(x + k) - load(z + k)) * load(inverse + k);
        squares += gap * gap;
    }
    real sum = sum_lanes(squares);
    for (; k < centers->d; k++) sum += ((x[k] - z[k]) * inverse[k]) * ((x[k] - z[k]) * inverse[k]);
    return sum;
}

static const real *origin_at(const rk_centers *centers, ptrdiff_t a)
{
    return (const real *)centers->shift + a * centers->d;
}

/* Its index. `distances` receives those from all the origins. */
static ptrdiff_t nearest_origin(const rk_centers *centers, const real *x, real *distances)
{
    ptrdiff_t best = 0;
    for (ptrdiff_t a = 0; a < centers->origins; a++) {
        distances[a] = apart(centers, x, origin_at(centers, a));
        if (distances[a] < distances[best]) best = a;
    }
    return best;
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

/* A sampled centre becomes an origin if a few others would have to be recomputed beside it, and
 * are far nearer to it than any origin is. */
static void choose_origins(rk_centers *centers, const real *Z)
{
    enum { SAMPLE = 31, COMPANY = 3, NEARER = 64 };
    const ptrdiff_t n = centers->n, d = centers->d, most = most_origins(centers);
    real *shift = centers->shift, distances[MAX_ORIGINS];
    const real *sample[SAMPLE];
    centers->origins = 1;
    for (ptrdiff_t k = 0; k < d; k++) shift[k] = is_radial(centers) ? rough_median(Z + k, n, d) : 0;
    if (most == 1) return;
    /* Steps of the golden ratio fall in with no period of the centres' order. */
    for (int s = 0; s < SAMPLE; s++)
        sample[s] = Z + (ptrdiff_t)(fmod(s * 0.6180339887498949, 1) * (double)n) * d;
    for (int s = 0; s < SAMPLE && centers->origins < most; s++) {
        const double norm = distances[nearest_origin(centers, sample[s], distances)];
        const double limit = rounding(centers) / TOLERANCE * norm - flat_top(&centers->profile);
        if (!(limit > 0 && norm < REAL_MAX / 16)) continue;
        int company = 0;
        for (int other = 0; other < SAMPLE; other++) {
            const double t = apart(centers, sample[s], sample[other]);
            company += t > 0 && t < fmin(limit, norm / NEARER);
        }
        if (company >= COMPANY) memcpy(shift + centers->origins++ * d, sample[s], (size_t)d * sizeof(real));
    }
}

/* Writes a row's bridge: |x - b|^2 for each b, and then 1 at its own origin, which it returns. */
static ptrdiff_t row_bridge(const rk_centers *centers, const real *x, real *bridge)
{
    const ptrdiff_t own = nearest_origin(centers, x, bridge), count = centers->origins;
    for (ptrdiff_t a = 0; a < count; a++) bridge[count + a] = a == own;
    return own;
}

/* The same for a centre, down a lane: 1 at its own origin b, and then |z - a|^2 - |a - b|^2. */
static ptrdiff_t center_bridge(const rk_centers *centers, const real *z, real *bridge)
{
    real distances[MAX_ORIGINS];
    const ptrdiff_t own = nearest_origin(centers, z, distances), count = centers->origins;
    for (ptrdiff_t a = 0; a < count; a++) {
        const real between = a == own ? 0 : apart(centers, origin_at(centers, a), origin_at(centers, own));
        bridge[a * WIDTH] = a == own, bridge[(count + a) * WIDTH] = distances[a] - between;
    }
    return own;
}

#endif
