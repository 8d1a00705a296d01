/* Kernel values and their products with weights, a block of rows by a panel at a time. */
#ifndef RK_FORWARD_H
#define RK_FORWARD_H

#include "formula.h"
#include "subnormals.h"

/* The sums of K W for one block of rows. With few outputs the lanes run over centres and are
 * added at the end; with many they run over outputs. */
typedef struct {
    ptrdiff_t n, k;
    int many;
    real *weights, *sums;
} accumulator;

static accumulator new_accumulator(ptrdiff_t n, ptrdiff_t k)
{
    return (accumulator){n, k, 2 * k >= WIDTH, NULL, NULL};
}

static ptrdiff_t weights_size(const accumulator *f)
{
    return f->many ? f->n * round_up(f->k, WIDTH) : round_up(f->n, WIDTH) * f->k;
}

static ptrdiff_t sums_size(const accumulator *f, ptrdiff_t rows)
{
    return rows * (f->many ? round_up(f->k, WIDTH) : f->k * LANES);
}

static void set_weights(accumulator *f, const real *W)
{
    (f->many ? pack_by_output : pack_by_center)(W, f->n, f->k, f->weights);
}

/* Outputs whose weights for a panel fit in registers together, and so share each read of K. */
#define GROUP 4

/* Adds the panel K to the sums of a few outputs, whose weights for it follow each other. */
INLINE void add_outputs(const int outputs, const real *K, ptrdiff_t rows, const real *weights,
                        real *sums)
{
    vec w[GROUP][TILE_VECTORS], values[TILE_VECTORS];
    UNROLL for (int o = 0; o < outputs; o++)
        EACH_VECTOR(v) w[o][v] = load(weights + o * WIDTH + v * LANES);
    for (ptrdiff_t i = 0; i < rows; i++) {
        EACH_VECTOR(v) values[v] = load(K + i * WIDTH + v * LANES);
        UNROLL for (int o = 0; o < outputs; o++) {
            vec sum = load(sums + (o * rows + i) * LANES);
            EACH_VECTOR(v) sum += values[v] * w[o][v];
            store(sums + (o * rows + i) * LANES, sum);
        }
    }
}

/* Adds the panel K, whose first centre has weights in row j of W. */
static void accumulate(accumulator *f, const real *K, ptrdiff_t rows, ptrdiff_t j)
{
    if (f->many) {
        for (ptrdiff_t o = 0; o < f->k; o += WIDTH)
            multiply((strided){K, WIDTH, 1}, rows, f->weights + o * f->n + j * WIDTH,
                     smaller(WIDTH, f->n - j), FROM_C, f->sums + o * rows);
        return;
    }
    const real *weights = f->weights + j * f->k;
    ptrdiff_t o = 0;
    for (; o + GROUP <= f->k; o += GROUP)
        add_outputs(GROUP, K, rows, weights + o * WIDTH, f->sums + o * rows * LANES);
    for (; o < f->k; o++) add_outputs(1, K, rows, weights + o * WIDTH, f->sums + o * rows * LANES);
}

static void read_sums(const accumulator *f, ptrdiff_t rows, real *out)
{
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t o = 0; o < f->k; o++)
            out[i * f->k + o] = f->many ? f->sums[(o / WIDTH * rows + i) * WIDTH + o % WIDTH]
                                        : sum_lanes(load(f->sums + (o * rows + i) * LANES));
}

/* sum = the sum over the rows of a tile, each times its u */
INLINE void sum_rows(const real *tile, ptrdiff_t count, const real *u, vec sum[TILE_VECTORS])
{
    enum { CHAINS = 8 / TILE_VECTORS }; /* eight sums at a time hide the latency of each */
    vec running[CHAINS][TILE_VECTORS] = {0};
    ptrdiff_t i = 0;
    for (; i + CHAINS <= count; i += CHAINS)
        UNROLL for (int c = 0; c < CHAINS; c++)
            EACH_VECTOR(v) running[c][v] += load(tile + (i + c) * WIDTH + v * LANES) * u[i + c];
    for (; i < count; i++) EACH_VECTOR(v) running[0][v] += load(tile + i * WIDTH + v * LANES) * u[i];
    UNROLL for (int c = 1; c < CHAINS; c++) EACH_VECTOR(v) running[0][v] += running[c][v];
    EACH_VECTOR(v) sum[v] = running[0][v];
}

/* Adds T'K to a panel of [output][lane], for the rows x k matrix T. */
static void add_back(const real *K, ptrdiff_t rows, const real *T, ptrdiff_t k, real *panel)
{
    vec sum[TILE_VECTORS];
    if (k > 1) {
        multiply((strided){T, 1, k}, k, K, rows, FROM_C, panel);
        return;
    }
    sum_rows(K, rows, T, sum);
    EACH_VECTOR(v) add_to(panel + v * LANES, sum[v]);
}

/* Adds the first `width` columns of the panel K, each row times its factor, to those of `out`. */
static void fold(const real *K, ptrdiff_t rows, ptrdiff_t width, const real *factors, real *out,
                 ptrdiff_t stride)
{
    for (ptrdiff_t i = 0; i < rows; i++, K += WIDTH, out += stride) {
        const real factor = factors[i];
        if (width == WIDTH) EACH_VECTOR(v) add_to(out + v * LANES, load(K + v * LANES) * factor);
        else for (ptrdiff_t lane = 0; lane < width; lane++) out[lane] += K[lane] * factor;
    }
}

/* Up to this many features the writes of a Gram block dominate, and they go fastest along a few
 * rows. */
#define FEW_FEATURES 32

static int block_gram(const rk_block *block, void *out, ptrdiff_t stride)
{
    const ptrdiff_t d = widest(block), m = block->m, start = block->start, stop = block->stop;
    const ptrdiff_t height = smaller(m, MAX_ROWS / (d <= FEW_FEATURES ? 8 : d <= DEPTH ? 4 : 1));
    program code;
    real *tape;
    int status = new_program(&code, block, height, 0);
    void *memory = allocate(1, (real **const[]){&tape}, (ptrdiff_t[]){code.tiles * height * WIDTH});
    if (!memory) status = -1;
    unsigned mode = rk_flush_subnormals();
    for (ptrdiff_t i = 0; !status && i < m; i += height) {
        load_rows(&code, i, smaller(height, m - i));
        for (ptrdiff_t j = start; j < stop; j += WIDTH) {
            real *to = (real *)out + i * stride + (j - start);
            const int whole = j + WIDTH <= stop;
            const real *K = evaluate(
                &code, j, (destination){.tape = tape, .K = whole ? to : NULL, .stride = stride});
            for (ptrdiff_t r = 0; !whole && r < code.count; r++)
                memcpy(to + r * stride, K + r * WIDTH, (size_t)(stop - j) * sizeof(real));
        }
    }
    rk_restore_subnormals(mode);
    free(memory), free_program(&code);
    return status;
}

/* Turns a block's predictions f into T = p (f + intercept), and adds K'T from the kept tiles. */
static void go_back(const rk_products *wanted, ptrdiff_t first, ptrdiff_t rows, ptrdiff_t n,
                    const real *tiles, ptrdiff_t step, real *back)
{
    const ptrdiff_t k = wanted->k;
    const real *p = (const real *)wanted->p + first, *intercept = wanted->intercept;
    real *T = (real *)wanted->ahead + first * k;
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t o = 0; o < k; o++) T[i * k + o] = p[i] * (T[i * k + o] + intercept[o]);
    for (ptrdiff_t j = 0; j < n; j += WIDTH) add_back(tiles + j * step, rows, T, k, back + j * k);
}

static int block_product(const rk_block *block, const rk_products *wanted)
{
    /* Half a block's tiles stay in the first-level cache. With many features, reading the centres
     * costs more than that saves. */
    const ptrdiff_t m = block->m, n = block->stop - block->start, k = wanted->k;
    const ptrdiff_t usual = widest(block) <= DEPTH ? MAX_ROWS / 2 : MAX_ROWS;
    const ptrdiff_t height = smaller(m, wanted->factors ? wanted->period : usual);
    const ptrdiff_t back_size = wanted->back ? round_up(n, WIDTH) * k : 0;
    const real *T = wanted->T, *factors = wanted->factors;
    accumulator f = new_accumulator(n, wanted->W ? k : 0);
    program code;
    real *tape, *back;
    int status = new_program(&code, block, height, 0);
    /* To go back, each panel keeps the first tile of its tape, which holds K. */
    const ptrdiff_t step = wanted->p ? height : 0;
    const ptrdiff_t tape_size = code.tiles * height * WIDTH + step * round_up(n, WIDTH);
    void *memory = allocate(
        4, (real **const[]){&tape, &f.weights, &f.sums, &back},
        (ptrdiff_t[]){tape_size, weights_size(&f), sums_size(&f, height), back_size});
    if (!memory) status = -1;
    unsigned mode = rk_flush_subnormals();
    if (!status && wanted->W) set_weights(&f, wanted->W);
    if (!status) clear(back, back_size);
    for (ptrdiff_t i = 0; !status && i < m; i += height) {
        const ptrdiff_t rows = smaller(height, m - i);
        load_rows(&code, i, rows);
        clear(f.sums, sums_size(&f, rows));
        for (ptrdiff_t j = 0; j < n; j += WIDTH) {
            const real *K = evaluate(&code, block->start + j, (destination){.tape = tape + j * step});
            if (wanted->W) accumulate(&f, K, rows, j);
            if (T) add_back(K, rows, T + i * k, k, back + j * k);
            if (factors)
                fold(K, rows, smaller(WIDTH, n - j), factors + i, (real *)wanted->folded + j,
                     wanted->stride);
        }
        if (wanted->W) read_sums(&f, rows, (real *)wanted->ahead + i * k);
        if (wanted->p) go_back(wanted, i, rows, n, tape, step, back);
    }
    if (!status && wanted->back) unpack_by_center(back, n, k, wanted->back);
    rk_restore_subnormals(mode);
    free(memory), free_program(&code);
    return status;
}

static int gram(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                ptrdiff_t m, void *out, ptrdiff_t stride)
{
    return block_gram(ONE_LEAF(centers, start, stop, X, m), out, stride);
}

static int product(const rk_centers *centers, ptrdiff_t start, ptrdiff_t stop, const void *X,
                   ptrdiff_t m, const void *W, ptrdiff_t k, void *out)
{
    return block_product(ONE_LEAF(centers, start, stop, X, m),
                         &(rk_products){.k = k, .W = W, .ahead = out});
}

static void apply(const rk_profile *profile, void *t, ptrdiff_t count)
{
    const ptrdiff_t rows = count / WIDTH;
    const size_t rest = (size_t)(count % WIDTH) * sizeof(real);
    real tail[WIDTH] = {0};
    unsigned mode = rk_flush_subnormals();
    sweep_profile(profile, t, rows, t, WIDTH, NULL);
    memcpy(tail, (real *)t + rows * WIDTH, rest);
    sweep_profile(profile, tail, 1, tail, WIDTH, NULL);
    memcpy((real *)t + rows * WIDTH, tail, rest);
    rk_restore_subnormals(mode);
}

#endif
