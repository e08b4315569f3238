/* Products add up in 16 bits for as long as they fit, which halves the multiplies of 4-bit types. */
#ifndef IR
#define IR 4
#define IV 2
#endif
enum { INT8_ROWS = IR, INT8_VECTORS = IV, PARTIAL_LIMIT = 32767 };

#include "x86_256.h"

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    __m256i sum = _mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)codes, (__m256i)values));
    __asm__("" : "+x"(sum)); /* or GCC does every multiply first, and spills the products */
    return (Ints)sum;
}

INLINE Ints dot_finish(Ints partial, int factor) {
    return (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(factor));
}

#define KERNELS avx2_kernels
#include "../kernels/table.h"
