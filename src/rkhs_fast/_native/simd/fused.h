/* The fused pass: a block of K is computed once, gives the predictions, and is still in cache
 * when the loss's slopes T come back for the gradients. A dense adjoint needs no predictions.
 *
 * The adjoint A flows down the formula a tile at a time. At each node it is factor u_i C_ij w_j.
 * With one output u = T and w = W, and the tile C is 1 until a product is met, so T W' is never
 * formed. Otherwise u and w are 1, and C starts as A. */
#ifndef RK_FUSED_H
#define RK_FUSED_H

#include "moments.h"

/* The adjoint at one node. */
typedef struct {
    const real *C; /* NULL for all ones */
    real factor;   /* the product of the amplitudes above */
    leaf_sums leaf; /* its `memory` is NULL if nothing is wanted of it */
} flow;

typedef struct {
    program code;
    const rk_adjoint *adjoint;
    const rk_node_gradients *out;
    flow *flows;
    ptrdiff_t n;
    int moving;   /* whether any node's gradient is wanted */
    int rank_one; /* whether u and w are the adjoint */
    int kept;     /* whether each panel has its own tape, which the predictions filled */
    real *tapes, *delicate;
    real *spaces;    /* a tile for each node's C */
    real *scratch;   /* a tile */
    real *T;         /* rows x k */
    real *ones;      /* as many as rows, or as centres */
    real *weights;   /* [panel][output][lane] */
    real *d_weights; /* the same layout */
    const real *u, *w;
} pass;

/* C * tile, entry by entry, in `space` if it has to be computed. */
static const real *times(const real *C, const real *tile, ptrdiff_t count, real *space)
{
    if (!C) return tile;
    for (ptrdiff_t at = 0; at < count * WIDTH; at += LANES)
        store(space + at, load(C + at) * load(tile + at));
    return space;
}

/* sum_ij u_i C_ij tile_ij w_j over the panel that starts at centre j */
static real paired(const pass *p, ptrdiff_t j, const real *C, const real *tile)
{
    vec sum[TILE_VECTORS], total = splat(0);
    sum_rows(times(C, tile, p->code.count, p->scratch), p->code.count, p->u, sum);
    EACH_VECTOR(v) total += sum[v] * load(p->w + j + v * LANES);
    return sum_lanes(total);
}

/* The offset only shifts t, so its derivative is a multiple of the slope. That of an inverse
 * multiquadric's value K in the logarithm of its power is K log K. */
static void add_shape(const pass *p, ptrdiff_t j, const flow *at, const real *K, const real *slopes)
{
    const rk_profile profile = at->leaf.centers->profile;
    double *d_log_shape = at->leaf.out.d_log_shape;
    if (!d_log_shape || profile.offset == 0) return;
    const int polynomial = profile.kind == RK_POLYNOMIAL;
    const real rate = polynomial ? profile.offset : 2 * profile.offset * profile.offset;
    d_log_shape[0] += at->factor * rate * paired(p, j, at->C, slopes);
    if (polynomial) return;
    const real log_height = -2 * profile.power * log(profile.offset), height = exp(log_height);
    for (ptrdiff_t i = 0; i < p->code.count * WIDTH; i += LANES) {
        const vec value = load(K + i);
        const vec excess = v_min(v_max(height / value - 1, splat(0)), splat(REAL_MAX / 4));
        store(p->scratch + i, value * (log_height - v_log1p(excess)));
    }
    d_log_shape[1] += at->factor * paired(p, j, at->C, p->scratch);
}

/* The root's C, for the block that starts at row `first` and the panel at centre j. */
static const real *root_adjoint(const pass *p, ptrdiff_t first, ptrdiff_t j)
{
    const rk_adjoint *A = p->adjoint;
    const ptrdiff_t count = p->code.count, width = smaller(WIDTH, p->n - j);
    real *C = p->spaces + (p->code.block->size - 1) * count * WIDTH;
    if (p->rank_one) return NULL;
    if (!A->dense) {
        multiply((strided){p->T, A->k, 1}, count, p->weights + j * A->k, A->k, FROM_ZERO, C);
        return C;
    }
    if (width < WIDTH) clear(C, count * WIDTH);
    for (ptrdiff_t i = 0; i < count; i++) {
        const real *row = A->dense + (first + i) * A->stride + j;
        if (width < WIDTH) memcpy(C + i * WIDTH, row, (size_t)width * sizeof(real));
        else EACH_VECTOR(v) store(C + i * WIDTH + v * LANES, load(row + v * LANES));
    }
    return C;
}

static destination panel_tape(const pass *p, ptrdiff_t j)
{
    const ptrdiff_t panel = p->kept ? j / WIDTH : 0;
    return (destination){.tape = p->tapes + panel * p->code.tiles * p->code.count * WIDTH,
                         .scratch = p->kept ? p->scratch : NULL,
                         .delicate = p->delicate + panel * p->code.block->size};
}

static void backward(pass *p, ptrdiff_t first, ptrdiff_t j)
{
    const ptrdiff_t count = p->code.count, area = count * WIDTH, k = p->adjoint->k;
    const ptrdiff_t last = p->code.block->size - 1;
    const step *steps = p->code.steps;
    const destination at = panel_tape(p, j);
    if (!p->kept) evaluate(&p->code, p->code.block->start + j, at);
    const real *K = at.tape + steps[last].values * area;
    vec sum[TILE_VECTORS] = {0};
    int summed = 0; /* whether `sum` is that of K's rows, as it is after a lone Gaussian's moments */
    if (p->moving || p->adjoint->dense) p->flows[last].C = root_adjoint(p, first, j);
    if (p->adjoint->dense) *p->adjoint->total += paired(p, j, p->flows[last].C, K);
    for (ptrdiff_t s = last; p->moving && s >= 0; s--) {
        flow *here = p->flows + s;
        const ptrdiff_t a = steps[s].first, b = steps[s].second;
        const real *values = at.tape + steps[s].values * area;
        if (steps[s].node.operation == RK_MULTIPLY) {
            p->flows[a].C = times(here->C, at.tape + steps[b].values * area, count, p->spaces + a * area);
            p->flows[b].C = times(here->C, at.tape + steps[a].values * area, count, p->spaces + b * area);
        } else if (steps[s].node.operation != RK_LEAF) {
            p->flows[a].C = p->flows[b].C = here->C;
            if (steps[s].node.operation != RK_ADD && p->out[s].d_log_shape)
                p->out[s].d_log_shape[0] += here->factor * paired(p, j, here->C, values);
        } else if (here->leaf.memory) {
            const real *slopes = at.tape + steps[s].slopes * area;
            add_shape(p, j, here, values, slopes);
            const real *S = times(here->C, slopes, count, p->scratch);
            if (at.delicate[s] != 0) add_direct(&here->leaf, j, S, p->scratch);
            else add_moments(&here->leaf, j, S, sum), summed = S == K && moves_centers(&here->leaf);
        }
    }
    if (p->rank_one && summed) EACH_VECTOR(v) add_to(p->d_weights + j + v * LANES, sum[v]);
    else if (p->adjoint->d_weights) add_back(K, count, p->T, k, p->d_weights + j * k);
}

static int is_wanted(const rk_node_gradients *out)
{
    return out->d_rows || out->d_centers || out->d_log_scale || out->d_log_shape;
}

static int begin_flows(pass *p, ptrdiff_t height)
{
    const ptrdiff_t last = p->code.block->size - 1;
    p->flows[last].factor = 1;
    for (ptrdiff_t s = last; s >= 0; s--) {
        const step *at = p->code.steps + s;
        flow *here = p->flows + s;
        const real below = here->factor * (at->node.operation == RK_AMPLIFY ? at->node.amplitude : 1);
        p->flows[at->first].factor = p->flows[at->second].factor = below;
        if (at->node.operation != RK_LEAF || !is_wanted(p->out + s)) continue;
        here->leaf = (leaf_sums){
            .centers = at->node.centers, .rows = &at->rows, .out = p->out[s],
            .start = p->code.block->start, .n = p->n, .u = p->u, .w = p->w,
            /* A Gaussian's slopes are read from its values. */
            .factor = here->factor * (at->slopes == at->values ? -0.5 : 1)};
        if (begin_leaf(&here->leaf, height)) return -1;
    }
    return 0;
}

static void run_pass(pass *p, accumulator *f, ptrdiff_t height)
{
    const rk_block *block = p->code.block;
    const rk_adjoint *A = p->adjoint;
    flow *const end = p->flows + block->size;
    for (ptrdiff_t i = 0; i < block->m; i += height) {
        const ptrdiff_t count = smaller(height, block->m - i);
        load_rows(&p->code, i, count);
        if (!A->dense) {
            clear(f->sums, sums_size(f, count));
            for (ptrdiff_t j = 0; j < p->n; j += WIDTH)
                accumulate(f, evaluate(&p->code, block->start + j, panel_tape(p, j)), count, j);
            read_sums(f, count, p->T);
            A->slopes(A->context, i, count, p->T);
            if (!p->moving && !A->d_weights) continue;
        }
        for (flow *at = p->flows; at < end; at++)
            if (at->leaf.memory) begin_rows(&at->leaf, i);
        for (ptrdiff_t j = 0; j < p->n; j += WIDTH) backward(p, i, j);
        for (flow *at = p->flows; at < end; at++)
            if (at->leaf.memory) end_rows(&at->leaf);
    }
    for (flow *at = p->flows; at < end; at++)
        if (at->leaf.memory) end_leaf(&at->leaf);
    if (A->d_weights) unpack_by_center(p->d_weights, p->n, A->k, A->d_weights);
}

/* Half a block of rows by this many columns of tape stays in the second-level cache. */
#define CACHED_COLUMNS 1024
/* With more features than this, a block has all the rows it can, since every block has to read
 * all the centres from further away. */
#define MANY_FEATURES 64
/* A nested kernel whose tapes would have more entries than this (8 MB) is evaluated twice instead,
 * so that scratch space does not grow with nodes times centres. */
#define MOST_KEPT (1 << 20)

static ptrdiff_t block_height(ptrdiff_t columns, ptrdiff_t d)
{
    if (d > MANY_FEATURES) return MAX_ROWS;
    return MAX_ROWS / (columns <= CACHED_COLUMNS ? 2 : columns <= 4 * CACHED_COLUMNS ? 4 : 8);
}

static int block_gradients(const rk_block *block, const rk_adjoint *A, const rk_node_gradients *out)
{
    const ptrdiff_t n = block->stop - block->start, padded = round_up(n, WIDTH), size = block->size;
    /* A shorter block would cost a nested kernel's products more than the cache saves. */
    const ptrdiff_t nested = smaller(n * size, n > 4 * CACHED_COLUMNS ? n : 4 * CACHED_COLUMNS);
    const ptrdiff_t k = A->k, columns = A->dense ? WIDTH : nested;
    const ptrdiff_t height = smaller(block->m, block_height(columns, widest(block)));
    pass p = {.adjoint = A, .out = out, .n = n, .rank_one = !A->dense && k == 1};
    for (ptrdiff_t s = 0; s < size; s++) p.moving |= is_wanted(out + s);
    int status = new_program(&p.code, block, height, p.moving);
    p.kept = !A->dense && (p.moving || A->d_weights) &&
             (size == 1 || p.code.tiles * height * padded <= MOST_KEPT);
    const ptrdiff_t panels = p.kept ? padded / WIDTH : 1, area = height * WIDTH;
    const ptrdiff_t ones = p.rank_one ? 0 : padded + height;
    accumulator f = new_accumulator(n, k);
    void *memory = allocate(
        10,
        (real **const[]){&p.tapes, &p.delicate, &p.spaces, &p.scratch, &p.T, &p.ones, &p.weights,
                         &p.d_weights, &f.weights, &f.sums},
        (ptrdiff_t[]){panels * p.code.tiles * area, panels * size, size * area, area, height * k, ones,
                      padded * k, padded * k, weights_size(&f), sums_size(&f, height)});
    p.flows = calloc((size_t)size, sizeof(flow));
    if (!memory || !p.flows) status = -1;
    unsigned mode = rk_flush_subnormals();
    if (!status) {
        set_weights(&f, A->W);
        if (p.moving) pack_by_center(A->W, n, k, p.weights);
        clear(p.d_weights, padded * k);
        for (ptrdiff_t i = 0; i < ones; i++) p.ones[i] = 1;
        p.u = p.rank_one ? p.T : p.ones, p.w = p.rank_one ? p.weights : p.ones;
        status = begin_flows(&p, height);
    }
    if (!status) run_pass(&p, &f, height);
    rk_restore_subnormals(mode);
    for (ptrdiff_t s = 0; p.flows && s < size; s++) free(p.flows[s].leaf.memory);
    free(p.flows), free(memory), free_program(&p.code);
    return status;
}

static int fused(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const double *X,
                 ptrdiff_t m, const double *W, ptrdiff_t k, rk_slopes slopes, void *context,
                 const rk_gradients *out)
{
    const rk_adjoint A = {.W = W, .k = k, .slopes = slopes, .context = context, .d_weights = out->d_weights};
    const rk_node_gradients leaf = {.d_centers = out->d_centers, .d_log_scale = out->d_log_scale};
    return block_gradients(ONE_LEAF(centers, start, stop, X, m), &A, &leaf);
}

#endif
