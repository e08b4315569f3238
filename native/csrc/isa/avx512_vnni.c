#include "x86_512_vnni.h"

#define HAS_PAIR_ADD
INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)values);
}

#define KERNELS avx512_vnni_kernels
#include "../kernels/table.h"
