/* Which variants this CPU can run. */
#include "api.h"

extern const rk_table rk_portable_f32, rk_portable_f64;
#ifdef RK_HAVE_X86
extern const rk_table rk_avx512_f32, rk_avx512_f64, rk_avx2_f32, rk_avx2_f64;
#endif
#ifdef RK_HAVE_NEON
extern const rk_table rk_neon_f32, rk_neon_f64;
#endif

int rk_variants(rk_variant *variants)
{
    int count = 0;
#ifdef RK_HAVE_X86
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        variants[count++] = (rk_variant){"avx512", &rk_avx512_f32, &rk_avx512_f64};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        variants[count++] = (rk_variant){"avx2", &rk_avx2_f32, &rk_avx2_f64};
#endif
#ifdef RK_HAVE_NEON
    variants[count++] = (rk_variant){"neon", &rk_neon_f32, &rk_neon_f64};
#endif
    variants[count++] = (rk_variant){"portable", &rk_portable_f32, &rk_portable_f64};
    return count;
}
