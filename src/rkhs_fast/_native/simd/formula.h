/* One tile of K: a block of rows by a panel of centres, for each node of the formula in turn. */
#ifndef RK_FORMULA_H
#define RK_FORMULA_H

#include "packing.h"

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
    int delicate = rows->displaced || is_displaced(centers, j);
    const origin norms = {0, rows->norms, (const real *)centers->norms + j};
    multiply(X, rows->count, scaled, d, delicate ? FROM_ZERO : norms, t);
    if (delicate) {
        const ptrdiff_t terms = 2 * centers->origins;
        multiply((strided){rows->bridges[0], 2 * MAX_ORIGINS, 1}, rows->count,
                 (const real *)centers->bridges + j * terms, terms, FROM_C, t);
    }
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

/* A node at work. A tape is an array of tiles, each rows x WIDTH. */
typedef struct {
    rk_node node;
    ptrdiff_t first, second;  /* the steps that are its operands; itself if it has none */
    ptrdiff_t begin;          /* the first step of its subtree */
    ptrdiff_t values, slopes; /* its tiles on the tape; the same tile if slopes are not kept */
    void *memory;
    row_block rows;
} step;

typedef struct {
    const rk_block *block;
    step *steps;
    ptrdiff_t tiles; /* on a tape */
    ptrdiff_t count; /* rows in the current block */
} program;

/* The most features that a leaf has. */
static ptrdiff_t widest(const rk_block *block)
{
    ptrdiff_t d = 0;
    for (const rk_node *node = block->nodes; node < block->nodes + block->size; node++)
        if (node->operation == RK_LEAF && node->centers->d > d) d = node->centers->d;
    return d;
}

static void free_program(program *code)
{
    for (ptrdiff_t s = 0; code->steps && s < code->block->size; s++) free(code->steps[s].memory);
    free(code->steps);
}

/* Gradients need every node's values, and the slopes of leaves: those of a Gaussian are a multiple
 * of its values. Otherwise the tape is a stack, on which a result replaces its first operand.
 * Call free_program even if this fails. */
static int new_program(program *code, const rk_block *block, ptrdiff_t height, int for_gradients)
{
    step *steps = malloc((size_t)block->size * sizeof(step));
    *code = (program){block, steps, 0, 0};
    int failed = !steps;
    for (ptrdiff_t s = 0, depth = 0; steps && s < block->size; s++) {
        step *at = steps + s;
        const rk_node node = at->node = block->nodes[s];
        const int leaf = node.operation == RK_LEAF;
        const int operands = !s || leaf || node.operation == RK_CONSTANT ? 0
                             : node.operation == RK_AMPLIFY              ? 1
                                                                         : 2;
        at->second = operands ? s - 1 : s;
        at->first = operands == 2 ? steps[s - 1].begin - 1 : at->second;
        at->begin = operands ? steps[at->first].begin : s;
        depth += 1 - operands;
        at->slopes = at->values = for_gradients ? code->tiles : depth - 1;
        if (for_gradients && leaf && node.centers->profile.kind != RK_GAUSSIAN) at->slopes++;
        if (at->slopes >= code->tiles) code->tiles = at->slopes + 1;
        at->memory = NULL;
        if (!leaf) continue;
        at->memory = allocate(1, (real **const[]){&at->rows.scaled},
                              (ptrdiff_t[]){height * row_stride(node.centers->d)});
        failed |= !at->memory;
    }
    return -failed;
}

/* Makes the rows [first, first + count) the current block. */
static void load_rows(program *code, ptrdiff_t first, ptrdiff_t count)
{
    code->count = count;
    for (ptrdiff_t s = 0; s < code->block->size; s++) {
        step *at = code->steps + s;
        if (at->node.operation != RK_LEAF) continue;
        const real *X = code->block->X[s];
        pack_rows(at->node.centers, X + first * at->node.centers->d, count, &at->rows);
    }
}

#define OPERAND(tile) load(tile + i * WIDTH + v * LANES)
#define COMBINE(expression)                                                   \
    for (ptrdiff_t i = 0; i < rows; i++)                                      \
        EACH_VECTOR(v) store(out + i * stride + v * LANES, expression);       \
    break

static void combine(rk_node node, const real *first, const real *second, ptrdiff_t rows, real *out,
                    ptrdiff_t stride)
{
    const vec amplitude = splat((real)node.amplitude);
    switch (node.operation) {
    case RK_CONSTANT: COMBINE(amplitude);
    case RK_AMPLIFY: COMBINE(OPERAND(first) * amplitude);
    case RK_ADD: COMBINE(OPERAND(first) + OPERAND(second));
    case RK_MULTIPLY: COMBINE(OPERAND(first) * OPERAND(second));
    }
}

/* Where `evaluate` writes. All but the tape may be NULL. */
typedef struct {
    real *tape;
    real *K; /* receives the last node's values, in rows `stride` apart, in the tape's place */
    ptrdiff_t stride;
    real *scratch;  /* a tile for the profiles' arguments, if the tape is not in the nearest cache */
    real *delicate; /* for each leaf's node, what `arguments` returned */
} destination;

/* K between the current rows and the panel that starts at centre j. Returns where it is. */
INLINE const real *evaluate(const program *code, ptrdiff_t j, destination to)
{
    const ptrdiff_t area = code->count * WIDTH, last = code->block->size - 1;
    real *out = NULL;
    for (ptrdiff_t s = 0; s <= last; s++) {
        const step *at = code->steps + s;
        real *own = to.tape + at->values * area;
        const ptrdiff_t stride = s == last && to.K ? to.stride : WIDTH;
        out = s == last && to.K ? to.K : own;
        if (at->node.operation != RK_LEAF) {
            combine(at->node, to.tape + code->steps[at->first].values * area,
                    to.tape + code->steps[at->second].values * area, code->count, out, stride);
            continue;
        }
        real *t = to.scratch ? to.scratch : own;
        const int delicate = arguments(at->node.centers, &at->rows, j, t);
        if (to.delicate) to.delicate[s] = (real)delicate;
        sweep_profile(&at->node.centers->profile, t, code->count, out, stride,
                      at->slopes != at->values ? to.tape + at->slopes * area : NULL);
    }
    return out;
}

/* A plain kernel's block: the formula of one leaf. It lives as long as the enclosing scope. */
#define ONE_LEAF(centers, start, stop, X, m) \
    (&(rk_block){&(rk_node){RK_LEAF, 1, centers}, (const void *[]){X}, 1, m, start, stop})

#endif
