/* All that the core knows of the machine: the vector type, a few operations and the tile size.
 *
 * Arithmetic uses the ordinary operators, on compiler vectors or, in the portable variant, on
 * plain scalars. A tile is TILE_ROWS x TILE_VECTORS accumulators and must fit in registers. */
#ifndef RK_VECTOR_H
#define RK_VECTOR_H

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if RK_BITS == 64
typedef double real;
typedef uint64_t word;
#define BY_PRECISION(f32, f64) f64
#else
typedef float real;
typedef uint32_t word;
#define BY_PRECISION(f32, f64) f32
#endif
#define REAL_MAX BY_PRECISION(FLT_MAX, DBL_MAX)
#define ROUNDOFF (BY_PRECISION(FLT_EPSILON, DBL_EPSILON) / 2)

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define PREFETCH(address, write) __builtin_prefetch(address, write)
#else
#define INLINE static inline
#define UNROLL
#define PREFETCH(address, write) ((void)0)
#endif

#if defined(RK_AVX512)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define NATIVE(name) BY_PRECISION(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(RK_AVX2)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define NATIVE(name) BY_PRECISION(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(RK_NEON)
#include <arm_neon.h>
#define VECTOR_BYTES 16
#define TILE_ROWS 6
#define TILE_VECTORS 4
#define NATIVE(name) BY_PRECISION(v##name##q_f32, v##name##q_f64)
#else
#define TILE_ROWS 2
#define TILE_VECTORS 8
#endif

#ifdef VECTOR_BYTES
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef word bits __attribute__((vector_size(VECTOR_BYTES)));
#else
typedef real vec;
typedef word bits;
#endif

#define LANES ((int)(sizeof(vec) / sizeof(real)))
#define WIDTH (TILE_VECTORS * LANES) /* centres in a panel */
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

INLINE vec splat(real x) { return x - (vec){0}; }

INLINE vec load(const real *from)
{
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(real *to, vec x) { memcpy(to, &x, sizeof x); }

INLINE void add_to(real *to, vec x) { store(to, load(to) + x); }

INLINE bits to_bits(vec x)
{
    bits b;
    memcpy(&b, &x, sizeof b);
    return b;
}

INLINE vec from_bits(bits b)
{
    vec x;
    memcpy(&x, &b, sizeof x);
    return x;
}

INLINE vec v_abs(vec x) { return from_bits(to_bits(x) & (~(word)0 >> 1)); }

#ifdef VECTOR_BYTES
INLINE vec v_min(vec a, vec b) { return NATIVE(min)(a, b); }
INLINE vec v_max(vec a, vec b) { return NATIVE(max)(a, b); }
INLINE vec v_sqrt(vec a) { return NATIVE(sqrt)(a); }

/* a > b ? yes : no, lane by lane */
INLINE vec if_greater(vec a, vec b, vec yes, vec no)
{
    bits mask = (bits)(a > b);
    return from_bits((mask & to_bits(yes)) | (~mask & to_bits(no)));
}
#else
INLINE vec v_min(vec a, vec b) { return a < b ? a : b; }
INLINE vec v_max(vec a, vec b) { return a > b ? a : b; }
INLINE vec v_sqrt(vec a) { return BY_PRECISION(sqrtf, sqrt)(a); }
INLINE vec if_greater(vec a, vec b, vec yes, vec no) { return a > b ? yes : no; }
#endif

/* Whether all WIDTH values exceed `limit`. NaN does not. */
INLINE int all_greater(const real *values, vec limit)
{
#if defined(RK_AVX512)
    BY_PRECISION(__mmask16, __mmask8) all = BY_PRECISION(0xffff, 0xff);
    EACH_VECTOR(v) all = BY_PRECISION(_mm512_mask_cmp_ps_mask, _mm512_mask_cmp_pd_mask)(
        all, load(values + v * LANES), limit, _CMP_GT_OQ);
    return all == BY_PRECISION(0xffff, 0xff);
#elif defined(VECTOR_BYTES)
    bits all = ~(bits){0};
    EACH_VECTOR(v) all &= (bits)(load(values + v * LANES) > limit);
#if defined(RK_AVX2)
    return NATIVE(movemask)(from_bits(all)) == (1 << LANES) - 1;
#else
    return vminvq_u32((uint32x4_t)all) != 0;
#endif
#else
    int all = 1;
    EACH_VECTOR(v) all &= values[v] > limit;
    return all;
#endif
}

INLINE real sum_lanes(vec x)
{
#if defined(RK_AVX512)
    return NATIVE(reduce_add)(x);
#else
    real lanes[sizeof(vec) / sizeof(real)], sum = 0;
    store(lanes, x);
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
#endif
}

#endif
