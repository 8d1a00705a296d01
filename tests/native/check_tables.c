/* Checks every table that this CPU can run against plain loops. It needs no Python, so it can be
 * cross-compiled and emulated. Its arguments name variants that must be among those found. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

static const rk_profile profiles[] = {
    {RK_GAUSSIAN, 0, 0},
    {RK_EXPONENTIAL, 0, 0},
    {RK_MATERN32, 0, 0},
    {RK_MATERN52, 0, 0},
    {RK_INVERSE_MULTIQUADRIC, 0.8, 0.5},
    {RK_INVERSE_MULTIQUADRIC, 1.2, 1.7},
    {RK_LAPLACIAN_L1, 0, 0},
    {RK_POLYNOMIAL, 0.9, 3},
};

/* m rows against the centres from `start` to n, in d features with k outputs. Every other point
 * is moved by `far`, where the quick formula for distances cancels. */
typedef struct {
    ptrdiff_t m, start, n, d, k;
    double far;
} shape;

static const shape shapes[] = {
    {1, 0, 1, 1, 1, 0},   {7, 0, 65, 3, 2, 0},  {101, 64, 99, 17, 1, 0},
    {13, 0, 21, 131, 35, 0}, {50, 0, 70, 5, 3, 1e4},
};

/* The values are held in float64 but are exact in float32, so one answer serves both. */
typedef struct {
    shape size;
    rk_profile profile;
    double *X, *Z, *W, *Y, *scale;
    double *K, *f, *d_weights, *d_centers, *d_log_scale, *d_rows;
} example;

static void *zeros(ptrdiff_t count, size_t itemsize)
{
    void *memory = calloc((size_t)count, itemsize);
    if (!memory) abort();
    return memory;
}

static double *doubles(ptrdiff_t count) { return zeros(count, sizeof(double)); }

static double *draw(ptrdiff_t rows, ptrdiff_t columns, double middle, double far)
{
    static uint64_t state = 1;
    double *values = doubles(rows * columns);
    for (ptrdiff_t i = 0; i < rows * columns; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        values[i] = (float)(middle + (double)(state >> 11) * 0x1p-52 - 1 + far * (i / columns % 2));
    }
    return values;
}

/* The profile's value at t, and its slope. */
static double phi(const rk_profile *profile, double t, double *slope)
{
    const double offset = profile->offset, power = profile->power;
    double r;
    switch (profile->kind) {
    case RK_GAUSSIAN: *slope = -exp(-t / 2) / 2; return exp(-t / 2);
    case RK_EXPONENTIAL: r = sqrt(t), *slope = r > 0 ? -exp(-r) / (2 * r) : 0; return exp(-r);
    case RK_MATERN32: r = sqrt(3 * t), *slope = -1.5 * exp(-r); return (1 + r) * exp(-r);
    case RK_MATERN52:
        r = sqrt(5 * t), *slope = -5 * (1 + r) * exp(-r) / 6;
        return (1 + r + r * r / 3) * exp(-r);
    case RK_INVERSE_MULTIQUADRIC:
        *slope = -power * pow(offset * offset + t, -power - 1);
        return pow(offset * offset + t, -power);
    case RK_LAPLACIAN_L1: *slope = -exp(-t); return exp(-t);
    default: *slope = power * pow(offset + t, power - 1); return pow(offset + t, power);
    }
}

/* One feature's term of t, and that term's derivatives in z, the log of the scale and x. */
typedef struct {
    double value, d_center, d_log_scale, d_row;
} term;

static term term_of(const example *e, ptrdiff_t i, ptrdiff_t j, ptrdiff_t feature)
{
    const double x = e->X[i * e->size.d + feature], s = e->scale[feature];
    const double z = e->Z[(e->size.start + j) * e->size.d + feature], u = (z - x) / s;
    const double sign = (u > 0) - (u < 0);
    switch (e->profile.kind) {
    case RK_POLYNOMIAL: return (term){x * z / (s * s), x / (s * s), -2 * x * z / (s * s), z / (s * s)};
    case RK_LAPLACIAN_L1: return (term){fabs(u), sign / s, -fabs(u), -sign / s};
    default: return (term){u * u, 2 * u / s, -2 * u * u, -2 * u / s};
    }
}

/* K, f = K W, and the gradients of |f - Y|^2 / 2. */
static void solve(example *e)
{
    const ptrdiff_t m = e->size.m, n = e->size.n - e->size.start, d = e->size.d, k = e->size.k;
    double *slopes = doubles(n);
    e->K = doubles(m * n), e->f = doubles(m * k);
    e->d_weights = doubles(n * k), e->d_centers = doubles(n * d), e->d_log_scale = doubles(d);
    e->d_rows = doubles(m * d);
    for (ptrdiff_t i = 0; i < m; i++) {
        for (ptrdiff_t j = 0; j < n; j++) {
            double t = 0;
            for (ptrdiff_t c = 0; c < d; c++) t += term_of(e, i, j, c).value;
            e->K[i * n + j] = phi(&e->profile, t, slopes + j);
            for (ptrdiff_t o = 0; o < k; o++) e->f[i * k + o] += e->K[i * n + j] * e->W[j * k + o];
        }
        for (ptrdiff_t j = 0; j < n; j++) {
            double pull = 0;
            for (ptrdiff_t o = 0; o < k; o++) {
                const double error = e->f[i * k + o] - e->Y[i * k + o];
                e->d_weights[j * k + o] += e->K[i * n + j] * error;
                pull += slopes[j] * e->W[j * k + o] * error;
            }
            for (ptrdiff_t c = 0; c < d; c++) {
                e->d_centers[j * d + c] += pull * term_of(e, i, j, c).d_center;
                e->d_log_scale[c] += pull * term_of(e, i, j, c).d_log_scale;
                e->d_rows[i * d + c] += pull * term_of(e, i, j, c).d_row;
            }
        }
    }
    free(slopes);
}

static example new_example(shape s, rk_profile profile)
{
    example e = {.size = s, .profile = profile};
    e.X = draw(s.m, s.d, 0, s.far), e.Z = draw(s.n, s.d, 0, s.far);
    e.W = draw(s.n - s.start, s.k, 0, 0), e.Y = draw(s.m, s.k, 0, 0);
    e.scale = draw(1, s.d, 1 + sqrt((double)s.d), 0);
    if (s.m > 1) memcpy(e.X, e.Z + s.start * s.d, (size_t)s.d * sizeof(double)); /* at a cusp */
    solve(&e);
    return e;
}

static void release(example *e)
{
    double *all[] = {e->X, e->Z,         e->W,         e->Y,           e->scale, e->K,
                     e->f, e->d_weights, e->d_centers, e->d_log_scale, e->d_rows};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]);
}

static void *converted(const double *values, ptrdiff_t count, size_t itemsize)
{
    void *copy = zeros(count, itemsize);
    if (itemsize == 8) return memcpy(copy, values, (size_t)count * itemsize);
    for (ptrdiff_t i = 0; i < count; i++) ((float *)copy)[i] = (float)values[i];
    return copy;
}

/* Whether any value is NaN, or off by more than a small part of the largest. Frees `found`. */
static int differs(const char *what, void *found, const double *expected, ptrdiff_t count,
                   size_t itemsize)
{
    double allowed = 0;
    int wrong = 0;
    for (ptrdiff_t i = 0; i < count; i++) allowed = fmax(allowed, fabs(expected[i]));
    allowed *= itemsize == 8 ? 1e-12 : 1e-5;
    for (ptrdiff_t i = 0; i < count && !wrong; i++) {
        const double value = itemsize == 8 ? ((double *)found)[i] : ((float *)found)[i];
        wrong = !(fabs(value - expected[i]) <= allowed);
        if (wrong) printf("%s[%td] is %.17g, not %.17g\n", what, i, value, expected[i]);
    }
    free(found);
    return wrong;
}

static void subtract_targets(void *context, ptrdiff_t first, ptrdiff_t count, double *f)
{
    const example *e = context;
    for (ptrdiff_t i = 0; i < count * e->size.k; i++) f[i] -= e->Y[first * e->size.k + i];
}

/* K'Y, and the rows of K folded with Y's first entries as factors. */
static int check_folds(const rk_table *table, size_t itemsize, const example *e, const rk_block *block)
{
    const ptrdiff_t m = e->size.m, n = e->size.n - e->size.start, k = e->size.k, period = 5;
    double *back = doubles(n * k), *folded = doubles(period * n);
    for (ptrdiff_t at = 0; at < m * n; at++) {
        folded[at % (period * n)] += e->Y[at / n] * e->K[at];
        for (ptrdiff_t o = 0; o < k; o++) back[at % n * k + o] += e->K[at] * e->Y[at / n * k + o];
    }
    void *Y = converted(e->Y, m * k, itemsize);
    const rk_products wanted = {.k = k, .T = Y, .back = zeros(n * k, itemsize), .factors = Y,
                                .folded = zeros(period * n, itemsize), .period = period, .stride = n};
    if (table->block_product(block, &wanted)) abort();
    int wrong = differs("back", wanted.back, back, n * k, itemsize);
    wrong += differs("folded", wanted.folded, folded, period * n, itemsize);
    free(back), free(folded), free(Y);
    return wrong;
}

/* The formula 0.25 K + K * 0.75 is K again, and each leaf has its share of every gradient. */
static int check_formula(const rk_table *table, size_t itemsize, example *e,
                         const rk_centers *centers, const void *X, const void *W)
{
    const shape s = e->size;
    const ptrdiff_t n = s.n - s.start;
    const rk_node nodes[] = {{RK_LEAF, 1, centers},     {RK_AMPLIFY, 0.25, NULL},
                             {RK_LEAF, 1, centers},     {RK_CONSTANT, 0.75, NULL},
                             {RK_MULTIPLY, 1, NULL},    {RK_ADD, 1, NULL}};
    const rk_block block = {nodes, (const void *[6]){X, NULL, X}, 6, s.m, s.start, s.n};
    void *K = zeros(s.m * n, itemsize), *f = zeros(s.m * s.k, itemsize);
    if (table->block_gram(&block, K, n)) abort();
    if (table->block_product(&block, &(rk_products){.k = s.k, .W = W, .ahead = f})) abort();
    int wrong = differs("nested gram", K, e->K, s.m * n, itemsize);
    wrong += differs("nested product", f, e->f, s.m * s.k, itemsize);
    wrong += check_folds(table, itemsize, e, &block);
    if (itemsize != 8) return wrong;
    double *d_rows = doubles(s.m * s.d), *d_centers = doubles(n * s.d), total = 0;
    const rk_node_gradients out[6] = {[0] = {.d_rows = d_rows},
                                      [2] = {.d_rows = d_rows, .d_centers = d_centers}};
    double *A = doubles(s.m * n); /* (f - Y) W' */
    for (ptrdiff_t at = 0; at < s.m * n; at++)
        for (ptrdiff_t o = 0, i = at / n; o < s.k; o++)
            A[at] += (e->f[i * s.k + o] - e->Y[i * s.k + o]) * e->W[at % n * s.k + o];
    const rk_adjoint adjoints[] = {{.W = W, .k = s.k, .slopes = subtract_targets, .context = e},
                                   {.dense = A, .stride = n, .total = &total}};
    for (int a = 0; a < 2; a++) {
        if (table->block_gradients(&block, adjoints + a, out)) abort();
        for (ptrdiff_t at = 0; at < n * s.d; at++) d_centers[at] /= 0.75;
        wrong += differs("d_rows", converted(d_rows, s.m * s.d, 8), e->d_rows, s.m * s.d, 8);
        wrong += differs("d_centers", converted(d_centers, n * s.d, 8), e->d_centers, n * s.d, 8);
        memset(d_rows, 0, (size_t)(s.m * s.d) * sizeof(double));
    }
    free(d_rows), free(d_centers), free(A);
    return wrong;
}

/* X'X, whose lower triangle must be all that is touched. */
static int check_squares(const rk_table *table, size_t itemsize, const example *e, const void *X)
{
    const ptrdiff_t m = e->size.m, d = e->size.d;
    double *expected = doubles(d * d);
    for (ptrdiff_t i = 0; i < m; i++)
        for (ptrdiff_t a = 0; a < d; a++)
            for (ptrdiff_t b = 0; b <= a; b++) expected[a * d + b] += e->X[i * d + a] * e->X[i * d + b];
    rk_squares task = {X, X, m, d, d, d, zeros(d * d, itemsize), d, 1};
    if (table->squares(&task)) abort();
    int wrong = differs("squares", task.out, expected, d * d, itemsize);
    free(expected);
    return wrong;
}

/* The number of wrong results. */
static int check(const rk_table *table, size_t itemsize, example *e)
{
    const shape s = e->size;
    const ptrdiff_t n = s.n - s.start;
    void *X = converted(e->X, s.m * s.d, itemsize), *Z = converted(e->Z, s.n * s.d, itemsize);
    void *W = converted(e->W, n * s.k, itemsize);
    void *K = zeros(s.m * n, itemsize), *f = zeros(s.m * s.k, itemsize);
    rk_centers centers = {.profile = e->profile, .n = s.n, .d = s.d};
    if (table->pack(&centers, e->scale, Z)) abort();
    if (table->gram(&centers, s.start, s.n, X, s.m, K, n)) abort();
    if (table->product(&centers, s.start, s.n, X, s.m, W, s.k, f)) abort();
    int wrong = differs("gram", K, e->K, s.m * n, itemsize);
    wrong += differs("product", f, e->f, s.m * s.k, itemsize);
    if (itemsize == 8) {
        rk_gradients out = {doubles(n * s.k), doubles(n * s.d), doubles(s.d)};
        if (table->fused(&centers, s.start, s.n, X, s.m, W, s.k, subtract_targets, e, &out)) abort();
        wrong += differs("d_weights", out.d_weights, e->d_weights, n * s.k, 8);
        wrong += differs("d_centers", out.d_centers, e->d_centers, n * s.d, 8);
        wrong += differs("d_log_scale", out.d_log_scale, e->d_log_scale, s.d, 8);
    }
    wrong += check_formula(table, itemsize, e, &centers, X, W) + check_squares(table, itemsize, e, X);
    if (wrong) printf("  for kind %d with %td rows in float%zu\n", e->profile.kind, s.m, 8 * itemsize);
    free(X), free(Z), free(W), free(centers.memory);
    return wrong;
}

static int check_variant(const rk_variant *variant)
{
    int wrong = 0, cases = 0;
    for (size_t p = 0; p < sizeof profiles / sizeof *profiles; p++)
        for (size_t s = 0; s < sizeof shapes / sizeof *shapes; s++, cases++) {
            example e = new_example(shapes[s], profiles[p]);
            wrong += check(variant->f32, 4, &e) + check(variant->f64, 8, &e);
            release(&e);
        }
    printf("%s: %d cases, %d wrong results\n", variant->name, cases, wrong);
    return wrong;
}

int main(int argc, char **argv)
{
    rk_variant variants[RK_MAX_VARIANTS];
    int count = rk_variants(variants), wrong = 0, missing = argc - 1;
    for (int v = 0; v < count; v++) {
        wrong += check_variant(variants + v);
        for (int a = 1; a < argc; a++) missing -= !strcmp(argv[a], variants[v].name);
    }
    if (missing) puts("a variant that was asked for is not available");
    return wrong || missing;
}
