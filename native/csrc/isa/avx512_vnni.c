/* AVX-512 with VNNI. These are also the vector kernels of a CPU with AMX. */
#include "isa/x86_512_vnni.h"

#define TAKES_RUNS
#define SERVES_TILES
enum { RUN_ROWS = 12 };

INLINE Words scale_bytes(Words codes, Words factors, Words addends, int bias) {
    static const uint8_t odd_bytes[16] = {1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15};
    const __m512i from_odd = in_each_quarter(odd_bytes);
    const __m512i even = _mm512_maddubs_epi16((__m512i)factors, (__m512i)codes);
    const __m512i odd = _mm512_maddubs_epi16((__m512i)(factors << 8), (__m512i)codes);
    const __m512i even_addends = _mm512_add_epi16((__m512i)addends, _mm512_set1_epi16((int16_t)(256 * bias + 128)));
    const __m512i odd_addends = _mm512_add_epi16((__m512i)addends, _mm512_set1_epi16((int16_t)(256 * bias + 127)));
    return (Words)_mm512_mask_shuffle_epi8(_mm512_add_epi16(odd, odd_addends), 0x5555555555555555,
                                           _mm512_add_epi16(even, even_addends), from_odd);
}

INLINE Words in_both_halves(Words lanes) {
    static const uint8_t lower_halves[16] = {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
    return (Words)_mm512_shuffle_epi8((__m512i)lanes, in_each_quarter(lower_halves));
}

#define HAS_PAIR_ADD
INLINE Words join_shorts(Words low, Words high) { return (low & 0xFFFF) | high << 16; }
INLINE Words greater_shorts(Words left, Words right) { return (Words)_mm512_max_epi16((__m512i)left, (__m512i)right); }

INLINE Ints pair_add(Ints sum, Words weights, Words values) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)values);
}

/* A Zen 4 reads one stream fastest. Four streams reach only half to two thirds of the speed of plain reads. */
#define READ_STREAMS 1
#define STREAM_LOCALITY 2

#define KERNELS avx512_vnni_kernels
#include "kernels/table.h"
