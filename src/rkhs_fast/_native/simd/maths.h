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

/* s = t + k ln 2 / rate, exactly but for its last rounding; then 2^r for r = slope s. The series is
 * in r, and its terms are scaled when this is compiled. */
INLINE vec remaining(const real *series, int count, vec t, vec k, const real rate)
{
    const vec s = (k * (LN2_HIGH / rate) + t) + k * (LN2_LOW / rate);
    const double slope = -rate * 1.4426950408889634;
    double scales[16] = {slope};
    UNROLL for (int i = 1; i < count; i++) scales[i] = scales[i - 1] * slope;
#define TERM(i) (real)(series[count - 1 - (i)] * scales[i])
    /* Odd and even terms apart, which halves the chain of dependent operations. */
    const vec square = s * s;
    vec high = splat(TERM(count - 1)), low = splat(TERM(count - 2));
    UNROLL for (int i = count - 3; i >= 0; i -= 2) high = high * square + TERM(i);
    UNROLL for (int i = count - 4; i >= 0; i -= 2) low = low * square + TERM(i);
#undef TERM
    return (count % 2 ? low * s + high : high * s + low) * s + 1;
}
#define REMAINING(series, t, k, rate) remaining(series, sizeof series / sizeof(real), t, k, rate)

/* exp(-rate t) for t >= 0 and a constant rate, a power of two, as 2^(k + r). It is exactly 1 at 0,
 * and results below the smallest normal number may be 0.
 * Each series is the Chebyshev fit of (2^r - 1) / r on the range that is left for r. */
#if defined(RK_AVX512) && RK_BITS == 64
INLINE vec v_decay(vec t, const real rate)
{
    static const real series[] = {
        0.00015403723980749254, 0.0013333781576784266, 0.009618129106919537, 0.05550410865663929,
        0.24022650695910075, 0.6931471805599457};
    const vec low = { /* 2^(j/16), j < 8 */
        1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916, 1.189207115002721,
        1.241857812073484, 1.2968395546510096, 1.3542555469368927};
    const vec high = {
        1.4142135623730951, 1.4768261459394993, 1.5422108254079407, 1.6104903319492543,
        1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474};
    const real slope = -rate * LOG2_E;
    t = v_min(t, splat(800 / rate));
    vec rounded = t * slope + ROUNDER / 16, k = rounded - ROUNDER / 16;
    vec base = _mm512_permutex2var_pd(low, (__m512i)to_bits(rounded), high);
    return _mm512_scalef_pd(base * REMAINING(series, t, k, rate), k);
}
#else
INLINE vec v_decay(vec t, const real rate)
{
#if RK_BITS == 64
    static const real series[] = {
        4.454960598186517e-10, 7.072585949269221e-09, 1.017806244584577e-07, 1.3215442587921685e-06,
        1.5252733829836116e-05, 0.00015403530441736047, 0.0013333558146416933, 0.009618129107606888,
        0.05550410866482159, 0.24022650695910097, 0.6931471805599453};
#else
    static const real series[] = {
        0.00133813025f, 0.00966636853f, 0.0555038101f, 0.24022349f, 0.693147181f};
#endif
    const real slope = -rate * LOG2_E, rounder = ROUNDER + EXPONENT_BIAS;
    /* At the clamp k is -EXPONENT_BIAS, and the bits of 2^k are those of zero. */
    t = v_min(t, splat(BY_PRECISION(88, 709) / rate));
    vec rounded = t * slope + rounder, k = rounded - rounder;
#ifdef RK_AVX512
    return _mm512_scalef_ps(REMAINING(series, t, k, rate), k);
#else
    return REMAINING(series, t, k, rate) * from_bits(to_bits(rounded) << MANTISSA_BITS);
#endif
}
#endif

/* log(2^k (1 + excess)) for a small excess, from log(1 + excess) = 2 atanh(s). */
INLINE vec log_of_parts(vec k, vec excess)
{
    static const real series[] = {
#if RK_BITS == 64
        2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11,
#endif
        (real)2 / 9, (real)2 / 7, (real)2 / 5, (real)2 / 3, 2};
    vec s = excess / (excess + 2);
    return k * LN2_HIGH + (k * LN2_LOW + s * POLYNOMIAL(series, s * s));
}

#define ROOT_HALF ((real)0.7071067811865476)

/* log(1 + x) for finite x >= 0. */
INLINE vec v_log1p(vec x)
{
    bits whole = to_bits(x + 1);
    bits exponent = (whole - to_bits(splat(ROOT_HALF))) >> MANTISSA_BITS;
    vec k = from_bits(exponent | to_bits(splat(ROUNDER))) - ROUNDER;
    return log_of_parts(
        k, if_greater(k, splat(0), from_bits(whole - (exponent << MANTISSA_BITS)) - 1, x));
}

/* log(x) for finite x > 0. It is finite at 0 too. */
INLINE vec v_log(vec x)
{
    bits raised = to_bits(x) + to_bits(splat(1));
    bits exponent = (raised - to_bits(splat(ROOT_HALF))) >> MANTISSA_BITS;
    vec k = from_bits(exponent | to_bits(splat(ROUNDER))) - (ROUNDER + EXPONENT_BIAS);
    return log_of_parts(k, from_bits(raised - (exponent << MANTISSA_BITS)) - 1);
}

#endif
