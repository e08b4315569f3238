/* What AVX-512, its VNNI and AMX share. */
#pragma once
#include "isa/x86_gather.h"

enum { LANES = 16, FLOAT_ROWS = 8, FLOAT_VECTORS = 2, BYTE_BIAS = 128 };

#include "kernels/vector.h"

INLINE Words load_bytes(const uint8_t *address) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)address));
}
INLINE Words load_shorts(const uint8_t *address) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)address));
}
INLINE Floats load_halves(const uint8_t *address) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)address)); }
INLINE void store_halves(uint16_t *address, Floats lanes) {
    _mm256_storeu_si256((void *)address, _mm512_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void store_bytes(int8_t *address, Ints lanes) {
    _mm_storeu_si128((void *)address, _mm512_cvtsepi32_epi8((__m512i)lanes));
}
INLINE Ints nearest(Floats lanes) { return (Ints)_mm512_cvtps_epi32(lanes); }
INLINE Floats greater(Floats left, Floats right) { return _mm512_max_ps(left, right); }
INLINE Floats multiply_add(Floats left, Floats right, Floats addend) { return _mm512_fmadd_ps(left, right, addend); }
INLINE float reduce_max(Floats lanes) { return _mm512_reduce_max_ps(lanes); }
INLINE float reduce_sum(Floats lanes) { return _mm512_reduce_add_ps(lanes); }

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(gather_eight(table, numbers)),
                                     gather_eight(table, numbers + 8), 1);
}

INLINE __m512i in_each_quarter(const uint8_t bytes[16]) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes));
}

INLINE Words look_up(const uint8_t table[16], Words indices) {
    return (Words)_mm512_shuffle_epi8(in_each_quarter(table), (__m512i)indices);
}
