/* Gathers by broadcasts and blends, which on a Zen 3 beat the gather instruction. */
#pragma once
#include "base.h"
#include <immintrin.h>

INLINE __m256i gather_eight(const uint32_t *table, const uint32_t *numbers) {
    __m256i each[8];
    FOR_UNROLLED (int lane = 0; lane < 8; lane++) each[lane] = _mm256_set1_epi32(table[numbers[lane]]);
    FOR_UNROLLED (int i = 0; i < 4; i++) each[i] = _mm256_blend_epi32(each[i], each[i + 4], 0xF0);
    FOR_UNROLLED (int i = 0; i < 2; i++) each[i] = _mm256_blend_epi32(each[i], each[i + 2], 0xCC);
    return _mm256_blend_epi32(each[0], each[1], 0xAA);
}
