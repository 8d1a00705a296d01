/* x86 takes a hundred cycles for each subnormal operand or result, and narrow kernels make them by
 * the million. The first call has this thread take them for zero; the second restores the mode. */
#ifndef RK_SUBNORMALS_H
#define RK_SUBNORMALS_H

#if defined(__x86_64__) || defined(_M_X64)
#include <pmmintrin.h>

static inline unsigned rk_flush_subnormals(void)
{
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return mode;
}

static inline void rk_restore_subnormals(unsigned mode) { _mm_setcsr(mode); }
#else
static inline unsigned rk_flush_subnormals(void) { return 0; }

static inline void rk_restore_subnormals(unsigned mode) { (void)mode; }
#endif

#endif
