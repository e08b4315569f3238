enum { INT8_ROWS = 4, INT8_VECTORS = 2, PARTIAL_LIMIT = 0 };

#include "x86_256.h"

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)codes, (__m256i)values);
}

INLINE Ints dot_finish(Ints partial, int factor) { return partial * factor; }

#define HAS_PAIR_ADD
INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)values);
}

#define KERNELS avx_vnni_kernels
#include "../kernels/table.h"
