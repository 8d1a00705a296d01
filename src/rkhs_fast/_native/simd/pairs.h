/* Sequential minimal optimisation: the dual of a loss with kinks, two weights at a time. */
#ifndef RK_PAIRS_H
#define RK_PAIRS_H

#include "api.h"
#include "scratch.h"
#include "subnormals.h"

#define BLOCKED BY_PRECISION(1e30f, 1e300) /* the offset of a move that the box forbids */

/* The greatest value so far in each lane, and where it was. */
typedef struct {
    vec value, place;
} leader;

INLINE void challenge(leader *best, vec value, vec place)
{
    best->place = if_greater(value, best->value, place, best->place);
    best->value = v_max(value, best->value);
}

INLINE ptrdiff_t winner(leader best, real *value)
{
    real values[sizeof(vec) / sizeof(real)], places[sizeof(vec) / sizeof(real)];
    store(values, best.value), store(places, best.place);
    int top = 0;
    for (int lane = 1; lane < LANES; lane++) top = values[lane] > values[top] ? lane : top;
    *value = values[top];
    return (ptrdiff_t)places[top];
}

/* Raising weight i gains residual + rise[i] per unit, and lowering it loses residual + fall[i]. */
INLINE void set_offsets(const rk_dual *dual, ptrdiff_t i, real *rise, real *fall)
{
    const double c = dual->weights[i];
    const real epsilon = (real)dual->epsilon[i];
    rise[i] = c >= dual->high[i] ? -BLOCKED : c < 0 ? epsilon : -epsilon;
    fall[i] = c <= dual->low[i] ? BLOCKED : c > 0 ? -epsilon : epsilon;
}

/* Moves weight i up and weight j down, as far as pays or to a kink. Returns the distance. */
INLINE double move_pair(const rk_dual *dual, ptrdiff_t i, ptrdiff_t j, double ideal)
{
    double *c = dual->weights;
    const double top = c[i] < 0 && dual->epsilon[i] > 0 ? 0 : dual->high[i];
    const double bottom = c[j] > 0 && dual->epsilon[j] > 0 ? 0 : dual->low[j];
    const double step = fmin(ideal, fmin(top - c[i], c[j] - bottom));
    c[i] = step == top - c[i] ? top : c[i] + step;
    c[j] = step == c[j] - bottom ? bottom : c[j] - step;
    return step;
}

static ptrdiff_t pair_steps(const rk_dual *dual, double tolerance, ptrdiff_t most)
{
    static const real counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const ptrdiff_t q = dual->size;
    const real *K = dual->K;
    real *r, *rise, *fall, *diagonal;
    void *memory = allocate(4, (real **const[]){&r, &rise, &fall, &diagonal},
                            (ptrdiff_t[]){q, q, q, q});
    if (!memory) return -1;
    unsigned mode = rk_flush_subnormals();
    for (ptrdiff_t i = 0; i < q; i++) {
        r[i] = (real)dual->residuals[i], diagonal[i] = K[i * q + i];
        set_offsets(dual, i, rise, fall);
    }
    const real *raised = K, *lowered = K;
    real step = 0;
    ptrdiff_t count = 0;
    for (; count < most; count++) {
        /* Apply the last step to the residuals, and find the weight that is best to raise. */
        leader first = {splat(-BLOCKED), splat(0)}, steepest = first;
        vec place = load(counting);
        for (ptrdiff_t t = 0; t < q; t += LANES, place += LANES) {
            vec residual = load(r + t) - step * (load(raised + t) - load(lowered + t));
            store(r + t, residual);
            challenge(&first, residual + load(rise + t), place);
            steepest.value = v_max(-residual - load(fall + t), steepest.value);
        }
        real up, down, gain;
        const ptrdiff_t i = winner(first, &up);
        winner(steepest, &down);
        if (!(up + down > tolerance)) break;

        /* Its partner is the one with which an unclipped step would gain the most. */
        leader second = {splat(0), splat(0)};
        const real unit = 1 / (up + down);
        const real flat = BY_PRECISION(1e-7f * diagonal[i] + 1e-30f, 1e-15 * diagonal[i] + 1e-200);
        raised = K + i * q, place = load(counting);
        for (ptrdiff_t t = 0; t < q; t += LANES, place += LANES) {
            vec slope = v_max(up - load(r + t) - load(fall + t), splat(0)) * unit;
            vec bend = v_max(diagonal[i] + load(diagonal + t) - 2 * load(raised + t), splat(flat));
            challenge(&second, slope * slope / bend, place);
        }
        const ptrdiff_t j = winner(second, &gain);
        if (!(gain > 0)) break;
        lowered = K + j * q;
        const double bend = fmax(diagonal[i] + diagonal[j] - 2 * raised[j], flat);
        step = (real)move_pair(dual, i, j, (up - r[j] - fall[j]) / bend);
        set_offsets(dual, i, rise, fall);
        set_offsets(dual, j, rise, fall);
    }
    rk_restore_subnormals(mode);
    free(memory);
    return count;
}

#endif
