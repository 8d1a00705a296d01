/* The register tile: a small matrix product whose right side is one panel wide.
 * Distances, products with many outputs and gradients are all made of it. */
#ifndef RK_TILE_H
#define RK_TILE_H

#include "vector.h"

/* A matrix with free strides, so that its transpose costs nothing. */
typedef struct {
    const real *data;
    ptrdiff_t row, step;
} strided;

/* Where a sum starts: at zero, at what C holds, or at row_terms[r] + column_terms[lane]. */
typedef struct {
    int accumulate;
    const real *row_terms, *column_terms;
} origin;

#define FROM_ZERO ((origin){0, NULL, NULL})
#define FROM_C ((origin){1, NULL, NULL})

INLINE void tile(const int rows, ptrdiff_t first, strided A, const real *B, ptrdiff_t steps,
                 origin from, real *C)
{
    vec sum[TILE_ROWS][TILE_VECTORS];
    const real *a = A.data + first * A.row;
    C += first * WIDTH;
    UNROLL for (int r = 0; r < rows; r++) EACH_VECTOR(v)
        sum[r][v] = from.row_terms ? load(from.column_terms + v * LANES) + from.row_terms[first + r]
                                   : splat(0);
    if (from.accumulate)
        UNROLL for (int r = 0; r < rows; r++) EACH_VECTOR(v) PREFETCH(C + r * WIDTH + v * LANES, 1);
    for (ptrdiff_t s = 0; s < steps; s++, a += A.step, B += WIDTH) {
        vec b[TILE_VECTORS];
        EACH_VECTOR(v) b[v] = load(B + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vec scalar = splat(a[r * A.row]);
            EACH_VECTOR(v) sum[r][v] += scalar * b[v];
        }
    }
    if (from.accumulate)
        UNROLL for (int r = 0; r < rows; r++) EACH_VECTOR(v)
            add_to(C + r * WIDTH + v * LANES, sum[r][v]);
    else
        UNROLL for (int r = 0; r < rows; r++) EACH_VECTOR(v)
            store(C + r * WIDTH + v * LANES, sum[r][v]);
}

/* Steps taken at once: that much of B stays in the first-level cache for all rows. */
#define DEPTH 128

/* C (rows x WIDTH) = from + A (rows x steps) B (steps x WIDTH) */
static void multiply(strided A, ptrdiff_t rows, const real *B, ptrdiff_t steps, origin from, real *C)
{
    for (; steps > 0; steps -= DEPTH, A.data += DEPTH * A.step, B += DEPTH * WIDTH, from = FROM_C) {
        ptrdiff_t depth = steps < DEPTH ? steps : DEPTH, r = 0;
        /* Two tiles of four rows keep the arithmetic busier than one of six and one of two. */
        for (; r + TILE_ROWS <= rows && (TILE_ROWS != 6 || rows - r != 8); r += TILE_ROWS)
            tile(TILE_ROWS, r, A, B, depth, from, C);
        for (; TILE_ROWS > 4 && r + 4 <= rows; r += 4) tile(TILE_ROWS > 4 ? 4 : 1, r, A, B, depth, from, C);
        for (; r + 2 <= rows; r += 2) tile(2, r, A, B, depth, from, C);
        if (r < rows) tile(1, r, A, B, depth, from, C);
    }
}

#endif
