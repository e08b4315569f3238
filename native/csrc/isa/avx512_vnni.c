#include "x86_512_vnni.h"

#define HAS_PAIR_ADD
INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)values);
}

/* On a Zen 4, four streams into L1 reach only half to two thirds of the speed of plain reads. */
#define READ_STREAMS 2
#define STREAM_LOCALITY 2

#define KERNELS avx512_vnni_kernels
#include "../kernels/table.h"
