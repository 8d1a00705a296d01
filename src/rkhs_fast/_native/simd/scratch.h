/* Sizes, and the allocation of scratch space. */
#ifndef RK_SCRATCH_H
#define RK_SCRATCH_H

#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "vector.h"

#define LINE ((ptrdiff_t)(64 / sizeof(real))) /* elements in a cache line */

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t unit) { return (a + unit - 1) / unit * unit; }

/* AddressSanitizer would not see one array of an allocation overrun the next without a gap. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GAP LINE
#define FORBID(values, count) ASAN_POISON_MEMORY_REGION(values, (size_t)(count) * sizeof(real))
#else
#define GAP 0
#define FORBID(values, count) ((void)0)
#endif

/* One allocation cut into `count` arrays that each start on a cache line. Returns what to free. */
static void *allocate(int count, real **const arrays[], const ptrdiff_t sizes[])
{
    ptrdiff_t total = LINE;
    for (int i = 0; i < count; i++) total += round_up(sizes[i], LINE) + GAP;
    char *memory = malloc((size_t)total * sizeof(real));
    if (!memory) return NULL;
#ifdef MADV_HUGEPAGE /* faulting in small pages would take longer than packing does */
    if ((size_t)total * sizeof(real) >= (4u << 20))
        madvise(memory - (uintptr_t)memory % 4096, (size_t)total * sizeof(real), MADV_HUGEPAGE);
#endif
    real *next = (real *)(memory + (-(uintptr_t)memory & 63));
    for (int i = 0; i < count; i++) {
        *arrays[i] = next;
        next += round_up(sizes[i], LINE) + GAP;
        FORBID(*arrays[i] + sizes[i], next - *arrays[i] - sizes[i]);
    }
    return memory;
}

static void clear(real *values, ptrdiff_t count) { memset(values, 0, (size_t)count * sizeof(real)); }

#endif
