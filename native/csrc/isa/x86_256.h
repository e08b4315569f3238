/* What AVX2 and AVX-VNNI share. */
#pragma once
#include "isa/x86_gather.h"

enum { LANES = 8, FLOAT_ROWS = 6, FLOAT_VECTORS = 2, BYTE_BIAS = 128 };

#include "kernels/vector.h"

INLINE Words load_bytes(const uint8_t *address) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)address));
}
INLINE Words load_shorts(const uint8_t *address) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)address));
}
INLINE Floats load_halves(const uint8_t *address) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)address)); }
INLINE void store_halves(uint16_t *address, Floats lanes) {
    _mm_storeu_si128((void *)address, _mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Ints nearest(Floats lanes) { return (Ints)_mm256_cvtps_epi32(lanes); }
INLINE Floats greater(Floats left, Floats right) { return _mm256_max_ps(left, right); }
INLINE Floats multiply_add(Floats left, Floats right, Floats addend) { return _mm256_fmadd_ps(left, right, addend); }

INLINE void store_bytes(int8_t *address, Ints lanes) {
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)lanes), _mm256_extracti128_si256((__m256i)lanes, 1));
    _mm_storel_epi64((void *)address, _mm_packs_epi16(shorts, shorts));
}

INLINE float reduce_max(Floats lanes) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE float reduce_sum(Floats lanes) {
    __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words)gather_eight(table, numbers);
}

INLINE Words look_up(const uint8_t table[16], Words indices) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                      (__m256i)indices);
}

INLINE Words join_shorts(Words low, Words high) {
    return (Words)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xAA);
}

INLINE Words greater_shorts(Words left, Words right) { return (Words)_mm256_max_epi16((__m256i)left, (__m256i)right); }
