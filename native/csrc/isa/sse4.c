/* SSE4.1, which adds a byte shuffle and products of bytes to the portable kernels. */
#include "isa/generic_128.h"
#include <smmintrin.h>

INLINE Words look_up(const uint8_t table[16], Words indices) {
    return (Words)_mm_shuffle_epi8(_mm_loadu_si128((const void *)table), (__m128i)indices);
}

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm_add_epi16((__m128i)partial, _mm_maddubs_epi16((__m128i)codes, (__m128i)values));
}

INLINE Ints dot_finish(Ints partial) { return (Ints)_mm_madd_epi16((__m128i)partial, _mm_set1_epi16(1)); }

#define KERNELS sse4_kernels
#include "kernels/table.h"
