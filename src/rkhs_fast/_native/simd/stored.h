/* A product with a stored matrix and one with its transpose, for one trip through memory. */
#ifndef RK_STORED_H
#define RK_STORED_H

#include "api.h"
#include "subnormals.h"
#include "vector.h"

#define TRIP_ROWS 4

/* The rows' products are taken while those of the `done` rows before them go back, from cache. */
INLINE void trip(const int rows, const int done, const rk_trip *task, ptrdiff_t i)
{
    const ptrdiff_t n = task->n;
    const double *K = task->K + i * n, *w = task->w;
    double *back = task->back, u[TRIP_ROWS], rest[TRIP_ROWS] = {0};
    vec sums[TRIP_ROWS] = {0};
    UNROLL for (int r = 0; r < done; r++) {
        const ptrdiff_t at = i - done + r;
        u[r] = task->bends[at] * task->f[at] + task->slopes[at];
    }
    ptrdiff_t j = 0;
    for (; j + LANES <= n; j += LANES) {
        vec sum = load(back + j);
        UNROLL for (int r = 0; r < rows; r++) sums[r] += load(K + r * n + j) * load(w + j);
        UNROLL for (int r = 0; r < done; r++) sum += load(K + (r - done) * n + j) * u[r];
        store(back + j, sum);
    }
    for (; j < n; j++) {
        UNROLL for (int r = 0; r < rows; r++) rest[r] += K[r * n + j] * w[j];
        UNROLL for (int r = 0; r < done; r++) back[j] += K[(r - done) * n + j] * u[r];
    }
    UNROLL for (int r = 0; r < rows; r++) task->f[i + r] = sum_lanes(sums[r]) + rest[r];
}

static void round_trip(const rk_trip *task)
{
    const ptrdiff_t whole = task->m - task->m % TRIP_ROWS;
    unsigned mode = rk_flush_subnormals();
    if (whole) trip(TRIP_ROWS, 0, task, 0);
    for (ptrdiff_t i = TRIP_ROWS; i < whole; i += TRIP_ROWS) trip(TRIP_ROWS, TRIP_ROWS, task, i);
    if (whole) trip(0, TRIP_ROWS, task, whole);
    for (ptrdiff_t i = whole; i < task->m; i++) trip(1, 0, task, i), trip(0, 1, task, i + 1);
    rk_restore_subnormals(mode);
}

#endif
