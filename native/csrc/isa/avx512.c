/* AVX-512 without VNNI. Products add up in 16 bits, as with AVX2. */
#include "isa/x86_512.h"

enum { INT8_ROWS = 4, INT8_VECTORS = 2, PARTIAL_LIMIT = 32767 };

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm512_add_epi16((__m512i)partial, _mm512_maddubs_epi16((__m512i)codes, (__m512i)values));
}

INLINE Ints dot_finish(Ints partial) { return (Ints)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1)); }

#define KERNELS avx512_kernels
#include "kernels/table.h"
