/* Blocks of A'A on the register tile. BLAS spends most of a narrow product in packing it twice. */
#ifndef RK_SQUARES_H
#define RK_SQUARES_H

#include "api.h"
#include "scratch.h"
#include "subnormals.h"
#include "tile.h"

static ptrdiff_t panels_of(ptrdiff_t columns) { return (columns + WIDTH - 1) / WIDTH; }

/* Each panel of WIDTH columns in turn, as `depth` contiguous rows that end in zeros. */
static void pack_columns(const real *A, ptrdiff_t stride, ptrdiff_t depth, ptrdiff_t columns,
                         real *panels)
{
    for (ptrdiff_t s = 0; s < depth; s++, A += stride) {
        real *to = panels + s * WIDTH;
        ptrdiff_t j = 0;
        for (; j + WIDTH <= columns; j += WIDTH, to += depth * WIDTH)
            EACH_VECTOR(v) store(to + v * LANES, load(A + j + v * LANES));
        if (j < columns) {
            EACH_VECTOR(v) store(to + v * LANES, splat(0));
            memcpy(to, A + j, (size_t)(columns - j) * sizeof(real));
        }
    }
}

static int add_squares(const rk_squares *task)
{
    const ptrdiff_t rows = task->rows, columns = task->columns;
    const int lower = task->left == task->right;
    real *left, *right, *sums;
    void *memory = allocate(3, (real **const[]){&left, &right, &sums},
                            (ptrdiff_t[]){panels_of(rows) * WIDTH * DEPTH,
                                          lower ? 0 : panels_of(columns) * WIDTH * DEPTH,
                                          panels_of(columns) * WIDTH * rows});
    if (!memory) return -1;
    if (lower) right = left;
    unsigned mode = rk_flush_subnormals();
    for (ptrdiff_t first = 0; first < task->m; first += DEPTH) {
        ptrdiff_t depth = task->m - first < DEPTH ? task->m - first : DEPTH;
        ptrdiff_t stride = task->stride, skipped = first * stride;
        pack_columns((const real *)task->left + skipped, stride, depth, rows, left);
        if (!lower) pack_columns((const real *)task->right + skipped, stride, depth, columns, right);
        for (ptrdiff_t j = 0; j < columns; j += WIDTH)
            for (ptrdiff_t i = lower ? j : 0; i < rows; i += WIDTH)
                multiply((strided){left + i * depth, 1, WIDTH}, rows - i < WIDTH ? rows - i : WIDTH,
                         right + j * depth, depth, first ? FROM_C : FROM_ZERO,
                         sums + j * rows + i * WIDTH);
    }
    for (ptrdiff_t i = 0; i < (task->m ? rows : 0); i++) {
        real *out = (real *)task->out + i * task->out_stride;
        ptrdiff_t end = lower ? i + 1 : columns;
        for (ptrdiff_t j = 0; j < end; j += WIDTH) {
            const real *sum = sums + j * rows + i * WIDTH;
            for (ptrdiff_t lane = 0; lane < WIDTH && j + lane < end; lane++)
                out[j + lane] += (real)task->factor * sum[lane];
        }
    }
    rk_restore_subnormals(mode);
    free(memory);
    return 0;
}

#endif
