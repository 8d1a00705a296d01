/* Vector exp and log, good to a few units in the last place. */
#ifndef RK_MATHS_H
#define RK_MATHS_H

#include "vector.h"

#define MANTISSA_BITS BY_PRECISION(23, 52)
#define EXPONENT_BIAS BY_PRECISION(127, 1023)
#define LOG2_E ((real)1.4426950408889634)
/* ln 2 in two parts; the first is short, so that its multiples are exact. */
#define LN2_HIGH BY_PRECISION(0x1.62ep-1f, 0x1.62e42feep-1)
#define LN2_LOW BY_PRECISION(3.1946184945e-5f, 1.9082149292705877e-10)
/* Adding this rounds to an integer and leaves that integer in the lowest bits. */
#define ROUNDER BY_PRECISION(0x1.8p23f, 0x1.8p52)

#define POLYNOMIAL(coefficients, x) horner(coefficients, sizeof coefficients / sizeof(real), x)

INLINE vec horner(const real *coefficients, int count, vec x)
{
    vec sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}

/* exp(x) for x <= 0, exactly 1 at 0. Results below the smallest normal number may be 0.
 * Each series is the Chebyshev fit of (exp(r) - 1) / r on the range that is left for r. */
#if defined(RK_AVX512) && RK_BITS == 64
INLINE vec v_exp(vec x)
{
    static const real series[] = {
        0.0013889063440655327, 0.008333472974951229, 0.041666666663595475, 0.16666666664209706,
        0.5000000000000001, 1.0000000000000007};
    const vec low = { /* 2^(j/16), j < 8 */
        1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916, 1.189207115002721,
        1.241857812073484, 1.2968395546510096, 1.3542555469368927};
    const vec high = {
        1.4142135623730951, 1.4768261459394993, 1.5422108254079407, 1.6104903319492543,
        1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474};
    x = v_max(x, splat(-800));
    vec rounded = x * LOG2_E + ROUNDER / 16, k = rounded - ROUNDER / 16;
    vec r = x - k * LN2_HIGH - k * LN2_LOW;
    vec base = _mm512_permutex2var_pd(low, (__m512i)to_bits(rounded), high);
    return _mm512_scalef_pd(base * (POLYNOMIAL(series, r) * r + 1), k);
}
#else
INLINE vec v_exp(vec x)
{
#if RK_BITS == 64
    static const real series[] = {
        2.510520637395701e-08, 2.7626357241447223e-07, 2.7557255425746435e-06,
        2.4801504346997686e-05, 0.00019841269874800493, 0.0013888888932488599,
        0.008333333333326141, 0.04166666666657314, 0.1666666666666667, 0.5000000000000006, 1.0};
#else
    static const real series[] = {
        0.00836317307f, 0.0418756445f, 0.166665770f, 0.499993721f, 1.00000000f};
#endif
    /* At the clamp k is -EXPONENT_BIAS, and the bits of 2^k are those of zero. */
    x = v_max(x, splat(BY_PRECISION(-88, -709)));
    vec rounded = x * LOG2_E + (ROUNDER + EXPONENT_BIAS), k = rounded - (ROUNDER + EXPONENT_BIAS);
    vec r = x - k * LN2_HIGH - k * LN2_LOW;
#ifdef RK_AVX512
    return _mm512_scalef_ps(POLYNOMIAL(series, r) * r + 1, k);
#else
    return (POLYNOMIAL(series, r) * r + 1) * from_bits(to_bits(rounded) << MANTISSA_BITS);
#endif
}
#endif

/* log(1 + x) for finite x >= 0: 1 + x = 2^k u with u near 1, and log u = 2 atanh(s). */
INLINE vec v_log1p(vec x)
{
    static const real series[] = {
#if RK_BITS == 64
        2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11,
#endif
        (real)2 / 9, (real)2 / 7, (real)2 / 5, (real)2 / 3, 2};
    bits whole = to_bits(x + 1);
    bits exponent = (whole - to_bits(splat((real)0.7071067811865476))) >> MANTISSA_BITS;
    vec k = from_bits(exponent | to_bits(splat(ROUNDER))) - ROUNDER;
    vec excess = if_greater(k, splat(0), from_bits(whole - (exponent << MANTISSA_BITS)) - 1, x);
    vec s = excess / (excess + 2);
    return k * LN2_HIGH + (k * LN2_LOW + s * POLYNOMIAL(series, s * s));
}

#endif
