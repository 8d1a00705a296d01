/* Finding a point's cells in a local model, and solving the small system of one cell or block. */
#ifndef RK_CELLS_H
#define RK_CELLS_H

#include "api.h"
#include "scratch.h"
#include "subnormals.h"
#include "tile.h"

#define EACH_PART(v) for (int v = 0; v < RK_GROUP; v += LANES)

/* Puts the anchors of one group among the nearest, which are in the order of their distances. */
static void scan_group(const rk_anchors *anchors, ptrdiff_t group, const double *x, int32_t *nearest,
                       double *squares)
{
    const double *coordinates = anchors->points + group * anchors->d * RK_GROUP;
    double found[RK_GROUP];
    vec least = splat(INFINITY);
    EACH_PART(v) {
        vec sum = splat(0);
        for (ptrdiff_t k = 0; k < anchors->d; k++) {
            vec gap = load(coordinates + k * RK_GROUP + v) - x[k];
            sum += gap * gap;
        }
        store(found + v, sum);
        least = v_min(least, sum);
    }
    if (!sum_lanes(if_greater(splat(squares[RK_NEAREST - 1]), least, splat(1), splat(0)))) return;
    for (int lane = 0; lane < RK_GROUP; lane++) {
        int at = RK_NEAREST - 1;
        if (!(found[lane] < squares[at])) continue;
        for (; at && found[lane] < squares[at - 1]; at--)
            squares[at] = squares[at - 1], nearest[at] = nearest[at - 1];
        squares[at] = found[lane], nearest[at] = (int32_t)(group * RK_GROUP + lane);
    }
}

/* The nearest box is scanned first, and then each box that could still hold a nearer anchor. */
static int nearest_anchors(const rk_anchors *anchors, const double *X, ptrdiff_t m, int32_t *nearest,
                           double *squares)
{
    const ptrdiff_t d = anchors->d, groups = anchors->groups;
    double *reach;
    void *memory = allocate(1, (real **const[]){&reach}, (ptrdiff_t[]){round_up(groups, RK_GROUP)});
    if (!memory) return -1;
    for (; m--; X += d, nearest += RK_NEAREST, squares += RK_NEAREST) {
        for (ptrdiff_t first = 0; first < groups; first += RK_GROUP) EACH_PART(v) {
            vec sum = splat(0);
            for (ptrdiff_t k = 0, at = first * d + v; k < d; k++, at += RK_GROUP) {
                vec gap = v_max(load(anchors->low + at) - X[k], X[k] - load(anchors->high + at));
                gap = v_max(gap, splat(0));
                sum += gap * gap;
            }
            store(reach + first + v, sum);
        }
        ptrdiff_t best = 0;
        for (ptrdiff_t group = 1; group < groups; group++) best = reach[group] < reach[best] ? group : best;
        for (int at = 0; at < RK_NEAREST; at++) squares[at] = INFINITY, nearest[at] = 0;
        scan_group(anchors, best, X, nearest, squares);
        for (ptrdiff_t group = 0; group < groups; group++)
            if (group != best && reach[group] < squares[RK_NEAREST - 1])
                scan_group(anchors, group, X, nearest, squares);
    }
    free(memory);
    return 0;
}

/* A squared pivot below this share of K(x, x) is rounding. Its row gets no weight. */
#define LEAST_PIVOT 1e-14

/* [U z] for the Cholesky factor U'U = K + diag(noise) and z = U'^-1 y, in panels of WIDTH columns.
 * A panel has only the rows down to the diagonal. */
typedef struct {
    double *panels, *inverse; /* the second holds 1 / U_ii */
    ptrdiff_t n;
} factor;

INLINE double *entry(const factor *U, ptrdiff_t row, ptrdiff_t column)
{
    const ptrdiff_t panel = column / WIDTH;
    return U->panels + (panel * (panel + 1) / 2 * WIDTH + row) * WIDTH + column % WIDTH;
}

/* Overwrites the rows `from` to `to` of a panel B with U'^-1 B, a strip of rows at a time. The rows
 * before them count as 0. If the panel is U's own and starts at the column `own`, it is factored on
 * the way. Nearly all of the work is the register tile's. */
static void substitute(const rk_cell *cell, const factor *U, double *panel, ptrdiff_t from,
                       ptrdiff_t to, ptrdiff_t own)
{
    double known[TILE_ROWS * WIDTH];
    for (ptrdiff_t top = from, rows; top < to; top += rows) {
        const ptrdiff_t left = smaller(WIDTH - top % WIDTH, to - top);
        rows = TILE_ROWS == 6 && left == 8 ? 4 : smaller(TILE_ROWS, left);
        if (top == from) clear(known, rows * WIDTH);
        multiply((strided){entry(U, from, top), 1, WIDTH}, rows, panel, top - from, FROM_ZERO, known);
        for (ptrdiff_t r = 0, i = top; r < rows; r++, i++) {
            double *row = panel + (i - from) * WIDTH;
            const double *column = entry(U, 0, i);
            vec rest[TILE_VECTORS];
            EACH_VECTOR(v) rest[v] = load(row + v * LANES) - load(known + r * WIDTH + v * LANES);
            for (ptrdiff_t s = top; s < i; s++) EACH_VECTOR(v)
                rest[v] -= column[s * WIDTH] * load(panel + (s - from) * WIDTH + v * LANES);
            if (i >= own) {
                EACH_VECTOR(v) store(row + v * LANES, rest[v]);
                const double pivot = row[i - own], least = LEAST_PIVOT * cell->K[i * cell->stride + i];
                U->inverse[i] = pivot > least && pivot > 0 ? 1 / sqrt(pivot) : 0;
            }
            EACH_VECTOR(v) store(row + v * LANES, rest[v] * U->inverse[i]);
        }
    }
}

static void fill_factor_panel(const rk_cell *cell, const factor *U, ptrdiff_t first)
{
    const ptrdiff_t n = cell->n, k = cell->k, height = smaller(first + WIDTH, n);
    double *row = entry(U, 0, first);
    for (ptrdiff_t i = 0; i < height; i++, row += WIDTH) {
        const double *K = cell->K + i * cell->stride;
        if (first + WIDTH <= n && i < first)
            EACH_VECTOR(v) store(row + v * LANES, load(K + first + v * LANES));
        else
            for (ptrdiff_t j = first; j < first + WIDTH; j++)
                row[j - first] = j < i ? 0 : j < n ? K[j] : j < n + k ? cell->y[i * k + j - n] : 0;
        if (i >= first) row[i - first] += cell->noise[i];
    }
    /* What lies left of the diagonal is never read as a result, but it must stay small. */
    for (ptrdiff_t i = first; i < height; i++)
        for (ptrdiff_t j = first; j < i; j++) *entry(U, i, j) = *entry(U, j, i);
}

/* The panel of W = U'^-1 that starts at the column `first`. It has only the rows from there on. */
INLINE double *lower_panel(double *W, ptrdiff_t padded, ptrdiff_t first)
{
    return W + first * padded - first * (first - WIDTH) / 2;
}

/* The inverse of U'U is W'W. */
static void invert(const rk_cell *cell, const factor *U, double *W)
{
    const ptrdiff_t n = cell->n, padded = round_up(n, WIDTH);
    double tile[WIDTH * WIDTH];
    for (ptrdiff_t first = 0; first < n; first += WIDTH) {
        const ptrdiff_t width = smaller(WIDTH, n - first);
        double *panel = lower_panel(W, padded, first);
        clear(panel, (n - first) * WIDTH);
        for (ptrdiff_t j = 0; j < width; j++) panel[j * WIDTH + j] = 1;
        substitute(cell, U, panel, first, n, n);
        vec sums[TILE_VECTORS];
        EACH_VECTOR(v) sums[v] = splat(0);
        for (const double *row = panel; row < panel + (n - first) * WIDTH; row += WIDTH)
            EACH_VECTOR(v) sums[v] += load(row + v * LANES) * load(row + v * LANES);
        EACH_VECTOR(v) store(tile + v * LANES, sums[v]);
        memcpy(cell->diagonal + first, tile, (size_t)width * sizeof(double));
        for (ptrdiff_t left = 0; cell->inverse && left <= first; left += WIDTH) {
            const double *earlier = lower_panel(W, padded, left) + (first - left) * WIDTH;
            multiply((strided){panel, 1, WIDTH}, width, earlier, n - first, FROM_ZERO, tile);
            for (ptrdiff_t i = 0; i < width; i++)
                memcpy(cell->inverse + (first + i) * n + left, tile + i * WIDTH,
                       (size_t)smaller(WIDTH, n - left) * sizeof(double));
            for (ptrdiff_t j = 0; left < first && j < WIDTH; j++)
                for (ptrdiff_t i = 0; i < width; i++)
                    cell->inverse[(left + j) * n + first + i] = tile[i * WIDTH + j];
        }
    }
}

/* The leading block of U is the factor of the kept rows alone, so one factor serves both fits. */
static int solve_cell(const rk_cell *cell)
{
    const ptrdiff_t n = cell->n, k = cell->k, width = round_up(n + k, WIDTH), padded = round_up(n, WIDTH);
    factor U = {.n = n};
    const int inverting = cell->whitened && cell->pivots && cell->diagonal;
    double *w, *W;
    void *memory = allocate(
        4, (real **const[]){&U.panels, &U.inverse, &w, &W},
        (ptrdiff_t[]){width * (width + WIDTH) / 2, n, padded, inverting * padded * (padded + WIDTH) / 2});
    if (!memory) return -1;
    unsigned mode = rk_flush_subnormals();
    for (ptrdiff_t first = 0; first < width; first += WIDTH) {
        fill_factor_panel(cell, &U, first);
        substitute(cell, &U, entry(&U, 0, first), 0, smaller(first + WIDTH, n), first);
    }
    for (ptrdiff_t i = cell->kept; i < n; i++) {
        const double *column = entry(&U, 0, i);
        double variance = cell->K[i * cell->stride + i];
        for (ptrdiff_t s = 0; s < cell->kept; s++) variance -= column[s * WIDTH] * column[s * WIDTH];
        cell->variances[i - cell->kept] = variance > 0 ? variance : 0;
        for (ptrdiff_t o = 0; o < k; o++) {
            const double *z = entry(&U, 0, n + o);
            double sum = 0;
            for (ptrdiff_t s = 0; s < cell->kept; s++) sum += column[s * WIDTH] * z[s * WIDTH];
            cell->predictions[(i - cell->kept) * k + o] = sum;
        }
    }
    for (ptrdiff_t o = 0; o < k; o++) { /* U w = z. Entries of w that are not yet known are 0. */
        clear(w, padded);
        for (ptrdiff_t i = n; i--;) {
            vec sums[TILE_VECTORS];
            EACH_VECTOR(v) sums[v] = splat(0);
            for (ptrdiff_t first = i - i % WIDTH; first < padded; first += WIDTH) {
                const double *row = entry(&U, i, first);
                EACH_VECTOR(v) sums[v] += load(row + v * LANES) * load(w + first + v * LANES);
            }
            for (int v = 1; v < TILE_VECTORS; v++) sums[0] += sums[v];
            cell->weights[i * k + o] = w[i] = (*entry(&U, i, n + o) - sum_lanes(sums[0])) * U.inverse[i];
        }
    }
    for (ptrdiff_t i = 0; cell->whitened && i < n; i++) {
        for (ptrdiff_t o = 0; o < k; o++) cell->whitened[i * k + o] = *entry(&U, i, n + o);
        if (cell->pivots) cell->pivots[i] = U.inverse[i];
    }
    if (inverting) invert(cell, &U, W);
    rk_restore_subnormals(mode);
    free(memory);
    return 0;
}

#endif
