/* AVX2. Products add up in 16 bits for as long as they fit, which halves the multiplies of 4-bit types. */
enum { INT8_ROWS = 4, INT8_VECTORS = 2, PARTIAL_LIMIT = 32767 };

#include "isa/x86_256.h"

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)values));
}

INLINE Ints dot_finish(Ints partial) { return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1)); }

#define HAS_PAIR_ADD
INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return sum + (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)values);
}

#define KERNELS avx2_kernels
#include "kernels/table.h"
