/* What AVX-512, its VNNI and AMX share. */
#pragma once
#include "x86_gather.h"

enum { LANES = 16, FLOAT_ROWS = 8, FLOAT_VECTORS = 2, BYTE_BIAS = 128 };

#include "../kernels/vector.h"

INLINE Words load_bytes(const uint8_t *p) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)p)); }
INLINE Words load_shorts(const uint8_t *p) { return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)); }
INLINE Floats load_halves(const uint8_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }
INLINE void store_halves(uint16_t *p, Floats x) {
    _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_bytes(int8_t *p, Ints x) { _mm_storeu_si128((void *)p, _mm512_cvtsepi32_epi8((__m512i)x)); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float reduce_max(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float reduce_sum(Floats x) { return _mm512_reduce_add_ps(x); }

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(gather_eight(table, numbers)),
                                     gather_eight(table, numbers + 8), 1);
}

INLINE Words look_up(const uint8_t table[16], Words indices) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}
