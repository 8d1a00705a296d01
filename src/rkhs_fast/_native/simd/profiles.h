/* The kernels' profiles phi(t), each with its slope dphi/dt. */
#ifndef RK_PROFILES_H
#define RK_PROFILES_H

#include "api.h"
#include "maths.h"

typedef struct {
    vec value, slope;
} point;

/* exp(-r) is 0 beyond this, and a polynomial in r is still finite. */
#define FAR 1000

INLINE point gaussian(vec t)
{
    vec value = v_decay(t, 0.5);
    return (point){value, value * (real)-0.5};
}

INLINE point exponential(vec t)
{
    vec r = v_sqrt(t), value = v_decay(r, 1);
    return (point){value, if_greater(r, splat(0), value * (real)-0.5 / r, splat(0))};
}

INLINE point matern32(vec t)
{
    vec r = v_min(v_sqrt(t * 3), splat(FAR)), decay = v_decay(r, 1);
    return (point){(r + 1) * decay, decay * (real)-1.5};
}

INLINE point matern52(vec t)
{
    vec r = v_min(v_sqrt(t * 5), splat(FAR)), decay = v_decay(r, 1);
    return (point){(r * (r * (real)(1. / 3) + 1) + 1) * decay, (r + 1) * decay * (real)(-5. / 6)};
}

/* height (1 + rate t)^-power, with rate = offset^-2 and height = rate^power */
INLINE point inverse_multiquadric(vec t, real rate, real height, real power)
{
    vec u = v_min(t * rate, splat(REAL_MAX / 4));
    vec value = power == (real)0.5 ? height / v_sqrt(u + 1)
                                   : height * v_decay(v_log1p(u) * power, 1);
    return (point){value, value * (-power * rate) / (u + 1)};
}

INLINE point laplacian_l1(vec t)
{
    vec value = v_decay(t, 1);
    return (point){value, -value};
}

INLINE point polynomial(vec t, real offset, int degree)
{
    vec base = t + offset, lower = splat(1), square = base;
    for (int rest = degree - 1; rest; rest >>= 1, square *= square)
        if (rest & 1) lower *= square;
    return (point){lower * base, lower * (real)degree};
}

/* r^order, times log r for an even order. The sign makes it conditionally positive definite. */
INLINE point polyharmonic(vec t, int order)
{
    vec lower = splat(order & 2 ? 1 : -1); /* with the sign, t^((order - 1) / 2) */
    t = v_max(t, splat(0));
    for (int rest = order; rest > 2; rest -= 2) lower *= t;
    if (order & 1) {
        vec r = v_sqrt(t);
        return (point){lower * r, if_greater(r, splat(0), lower * (real)(order / 2.) / r, r)};
    }
    vec log_r = v_log(t) * (real)0.5, slope = lower * (log_r * (real)(order / 2) + (real)0.5);
    return (point){lower * t * log_r, if_greater(t, splat(0), slope, t)};
}

INLINE point multiquadric(vec t)
{
    vec value = -v_sqrt(t + 1);
    return (point){value, (real)0.5 / value};
}

/* A length t0 with |phi'(t)| <= phi(0) / (t0 + t): an error in t matters only relative to t0 + t. */
static double flat_top(const rk_profile *profile)
{
    switch (profile->kind) {
    case RK_GAUSSIAN: return 2;
    case RK_MATERN32: return 0.6;
    case RK_MATERN52: return 1.2;
    case RK_INVERSE_MULTIQUADRIC: return profile->offset * profile->offset / fmax(profile->power, 1);
    case RK_MULTIQUADRIC: return 1;
    /* Beyond the first order, the error of a close pair is less than the rounding of a far one. */
    case RK_POLYHARMONIC: return profile->power > 1 ? 1e30 : 0;
    default: return 0;
    }
}

/* Two loops, so that the slope is not even computed where it is not wanted. */
#define SWEEP(expression)                                                     \
    if (slopes)                                                               \
        for (ptrdiff_t i = 0; i < rows; i++) EACH_VECTOR(v) {                 \
            vec t = load(arguments + i * WIDTH + v * LANES);                  \
            point at = expression;                                            \
            store(values + i * stride + v * LANES, at.value);                 \
            store(slopes + i * WIDTH + v * LANES, at.slope);                  \
        }                                                                     \
    else                                                                      \
        for (ptrdiff_t i = 0; i < rows; i++) {                                \
            vec row[TILE_VECTORS]; /* stored last, so that they can overlap */ \
            EACH_VECTOR(v) {                                                  \
                vec t = load(arguments + i * WIDTH + v * LANES);              \
                row[v] = (expression).value;                                  \
            }                                                                 \
            EACH_VECTOR(v) store(values + i * stride + v * LANES, row[v]);    \
        }                                                                     \
    break

/* The profile over rows x WIDTH arguments. `values` may be `arguments`, and `slopes` NULL. */
static void sweep_profile(const rk_profile *profile, const real *arguments, ptrdiff_t rows,
                          real *values, ptrdiff_t stride, real *slopes)
{
    const real offset = (real)profile->offset, power = (real)profile->power;
    switch (profile->kind) {
    case RK_GAUSSIAN: SWEEP(gaussian(t));
    case RK_EXPONENTIAL: SWEEP(exponential(t));
    case RK_MATERN32: SWEEP(matern32(t));
    case RK_MATERN52: SWEEP(matern52(t));
    case RK_LAPLACIAN_L1: SWEEP(laplacian_l1(t));
    case RK_POLYNOMIAL: SWEEP(polynomial(t, offset, (int)power));
    case RK_MULTIQUADRIC: SWEEP(multiquadric(t));
    case RK_POLYHARMONIC:
        if (power == 2) {
            SWEEP(polyharmonic(t, 2));
        }
        SWEEP(polyharmonic(t, (int)power));
    case RK_INVERSE_MULTIQUADRIC: {
        const double rate = 1 / (profile->offset * profile->offset);
        const real height = (real)pow(rate, profile->power);
        SWEEP(inverse_multiquadric(t, (real)rate, height, power));
    }
    }
}

#endif
