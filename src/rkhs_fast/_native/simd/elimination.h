/* Solving a small system that may be indefinite, by Gaussian elimination with partial pivoting. */
#ifndef RK_ELIMINATION_H
#define RK_ELIMINATION_H

#include "api.h"
#include "vector.h"

/* A row is updated in whole vectors, which also changes some entries that are no longer needed. */
static double eliminate(double *A, ptrdiff_t size, ptrdiff_t k, ptrdiff_t stride)
{
    double least = INFINITY;
    for (ptrdiff_t c = 0; c < size; c++) {
        const ptrdiff_t first = c / LANES * LANES, last = size + k;
        double *top = A + c * stride, *best = top, largest = 0;
        for (double *row = top; row < A + size * stride; row += stride)
            if (fabs(row[c]) > largest) largest = fabs(row[c]), best = row;
        if (!largest) return 0;
        least = fmin(least, largest);
        const double inverse = 1 / best[c];
        for (ptrdiff_t j = first; j < last; j += LANES) {
            const vec scaled = load(best + j) * inverse;
            store(best + j, load(top + j));
            store(top + j, scaled);
        }
        for (double *row = top + stride; row < A + size * stride; row += stride) {
            const double factor = row[c];
            for (ptrdiff_t j = first; j < last; j += LANES)
                store(row + j, load(row + j) - load(top + j) * factor);
        }
    }
    for (ptrdiff_t c = size - 1; c > 0; c--)
        for (ptrdiff_t j = size; j < size + k; j++)
            for (ptrdiff_t i = 0; i < c; i++) A[i * stride + j] -= A[i * stride + c] * A[c * stride + j];
    return least;
}

#endif
