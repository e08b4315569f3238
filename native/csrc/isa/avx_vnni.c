/* AVX-VNNI, which is the int8 dot product on 256-bit vectors. */
enum { RUN_ROWS = 6, PARTIAL_LIMIT = 0 };

#include "isa/x86_256.h"

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)codes, (__m256i)values);
}

INLINE Ints dot_finish(Ints partial) { return partial; }

#define TAKES_RUNS
INLINE Words scale_bytes(Words codes, Words factors, Words addends, int bias) {
    const __m256i even = _mm256_maddubs_epi16((__m256i)factors, (__m256i)codes);
    const __m256i odd = _mm256_maddubs_epi16((__m256i)(factors << 8), (__m256i)codes);
    const __m256i even_addends = _mm256_add_epi16((__m256i)addends, _mm256_set1_epi16((int16_t)(256 * bias + 128)));
    const __m256i odd_addends = _mm256_add_epi16((__m256i)addends, _mm256_set1_epi16((int16_t)(256 * bias + 127)));
    const Words low = (Words)_mm256_srli_epi16(_mm256_add_epi16(even, even_addends), 8);
    return low | ((Words)_mm256_add_epi16(odd, odd_addends) & 0xFF00FF00u);
}

INLINE Words in_both_halves(Words lanes) { return (lanes & 0xFFFF) | lanes << 16; }

#define HAS_PAIR_ADD
INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)values);
}

#define KERNELS avx_vnni_kernels
#include "kernels/table.h"
