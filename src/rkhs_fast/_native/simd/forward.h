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

static int block_product(const rk_block *block, const void *W, ptrdiff_t k, void *out)
{
    /* Half a block's tiles stay in the first-level cache. With many features, reading the centres
     * costs more than that saves. */
    const ptrdiff_t m = block->m, start = block->start, stop = block->stop;
    const ptrdiff_t height = smaller(m, widest(block) <= DEPTH ? MAX_ROWS / 2 : MAX_ROWS);
    accumulator f = new_accumulator(stop - start, k);
    program code;
    real *tape;
    int status = new_program(&code, block, height, 0);
    void *memory = allocate(
        3, (real **const[]){&tape, &f.weights, &f.sums},
        (ptrdiff_t[]){code.tiles * height * WIDTH, weights_size(&f), sums_size(&f, height)});
    if (!memory) status = -1;
    unsigned mode = rk_flush_subnormals();
    if (!status) set_weights(&f, W);
    for (ptrdiff_t i = 0; !status && i < m; i += height) {
        load_rows(&code, i, smaller(height, m - i));
        clear(f.sums, sums_size(&f, code.count));
        for (ptrdiff_t j = start; j < stop; j += WIDTH)
            accumulate(&f, evaluate(&code, j, (destination){.tape = tape}), code.count, j - start);
        read_sums(&f, code.count, (real *)out + i * k);
    }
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
    return block_product(ONE_LEAF(centers, start, stop, X, m), W, k, out);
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
