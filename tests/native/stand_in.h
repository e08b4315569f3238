/* The stand-in build includes this first. It runs AVX-512 and AVX-VNNI on an AVX2 CPU, through SIMDe. */
#pragma once
#include <immintrin.h>
#include <simde/x86/avx512.h>

#define _mm512_add_epi16 simde_mm512_add_epi16
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_cvtsepi32_epi8 simde_mm512_cvtsepi32_epi8
#define _mm256_dpwssd_avx_epi32(sum, left, right) _mm256_add_epi32(sum, _mm256_madd_epi16(left, right))
#define _mm512_dpwssd_epi32(sum, left, right) simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(left, right))
#define _mm512_castsi256_si512 simde_mm512_castsi256_si512
#undef _mm512_inserti64x4
#define _mm512_inserti64x4 simde_mm512_inserti64x4
#undef _mm512_cmp_ps_mask
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_mask_shuffle_epi8 simde_mm512_mask_shuffle_epi8
#define _mm512_max_epi16 simde_mm512_max_epi16
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_stream_si512 simde_mm512_storeu_si512

/* SIMDe 0.7 lacks the rest. Each is the AVX2 instruction on both halves. */
typedef union {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
} Halves;

#define STAND_IN static inline __attribute__((always_inline))

/* SIMDe's dot product of bytes takes one lane at a time, which is too slow for a real model. */
STAND_IN __m256i stand_in_dpbusd_256(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
    const __m256i even_unsigned = _mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(0xFF));
    const __m256i even_signed = _mm256_srai_epi16(_mm256_slli_epi16(signed_bytes, 8), 8);
    const __m256i even = _mm256_madd_epi16(even_unsigned, even_signed);
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(unsigned_bytes, 8), _mm256_srai_epi16(signed_bytes, 8));
    return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

STAND_IN __m512i stand_in_dpbusd_512(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    Halves out = {.integers = sums};
    const Halves left = {.integers = unsigned_bytes};
    const Halves right = {.integers = signed_bytes};
    for (int i = 0; i < 2; i++)
        out.integer_halves[i] =
            stand_in_dpbusd_256(out.integer_halves[i], left.integer_halves[i], right.integer_halves[i]);
    return out.integers;
}

STAND_IN __m512i stand_in_cvtepu8_epi32(__m128i lanes) {
    return (Halves){.integer_halves = {_mm256_cvtepu8_epi32(lanes), _mm256_cvtepu8_epi32(_mm_srli_si128(lanes, 8))}}
        .integers;
}

STAND_IN __m512i stand_in_cvtepu16_epi32(__m256i lanes) {
    const __m128i low = _mm256_castsi256_si128(lanes);
    const __m128i high = _mm256_extracti128_si256(lanes, 1);
    return (Halves){.integer_halves = {_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)}}.integers;
}

STAND_IN __m512 stand_in_cvtph_ps(__m256i lanes) {
    const __m128i low = _mm256_castsi256_si128(lanes);
    const __m128i high = _mm256_extracti128_si256(lanes, 1);
    return (Halves){.float_halves = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.floats;
}

STAND_IN __m512i stand_in_cvtps_epi32(__m512 lanes) {
    Halves in = {lanes};
    return (Halves){.integer_halves = {_mm256_cvtps_epi32(in.float_halves[0]), _mm256_cvtps_epi32(in.float_halves[1])}}
        .integers;
}

STAND_IN __m512 stand_in_fmadd_ps(__m512 left_factors, __m512 right_factors, __m512 addends) {
    const Halves left = {left_factors};
    const Halves right = {right_factors};
    Halves sum = {addends};
    for (int i = 0; i < 2; i++)
        sum.float_halves[i] = _mm256_fmadd_ps(left.float_halves[i], right.float_halves[i], sum.float_halves[i]);
    return sum.floats;
}

STAND_IN float stand_in_reduce_max_ps(__m512 lanes) {
    float peak = lanes[0];
    for (int i = 1; i < 16; i++) peak = lanes[i] > peak ? lanes[i] : peak;
    return peak;
}

STAND_IN float stand_in_reduce_add_ps(__m512 lanes) {
    float sum = 0;
    for (int i = 0; i < 16; i++) sum += lanes[i];
    return sum;
}

/* The kernels only ever take what is left above the floor. */
STAND_IN __m512 stand_in_reduce_ps(__m512 lanes, int rounding) {
    (void)rounding;
    for (int i = 0; i < 16; i++) lanes[i] -= __builtin_floorf(lanes[i]);
    return lanes;
}

STAND_IN __m512 stand_in_maskz_scalef_ps(__mmask16 kept, __m512 lanes, __m512 powers) {
    for (int i = 0; i < 16; i++) lanes[i] = kept >> i & 1 ? lanes[i] * __builtin_exp2f(__builtin_floorf(powers[i])) : 0;
    return lanes;
}

#undef _mm512_reduce_ps
#define _mm512_reduce_ps stand_in_reduce_ps
#undef _mm512_maskz_scalef_ps
#define _mm512_maskz_scalef_ps stand_in_maskz_scalef_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(lanes, rounding)                                                                               \
    _mm256_set_m128i(_mm256_cvtps_ph((Halves){lanes}.float_halves[1], rounding),                                       \
                     _mm256_cvtps_ph((Halves){lanes}.float_halves[0], rounding))
#define _mm256_dpbusd_avx_epi32 stand_in_dpbusd_256
#define _mm512_dpbusd_epi32 stand_in_dpbusd_512
#define _mm512_cvtepu8_epi32 stand_in_cvtepu8_epi32
#define _mm512_cvtepu16_epi32 stand_in_cvtepu16_epi32
#define _mm512_cvtph_ps stand_in_cvtph_ps
#define _mm512_cvtps_epi32 stand_in_cvtps_epi32
#define _mm512_fmadd_ps stand_in_fmadd_ps
#define _mm512_reduce_max_ps stand_in_reduce_max_ps
#define _mm512_reduce_add_ps stand_in_reduce_add_ps
