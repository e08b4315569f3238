/* Vectors of LANES 32-bit lanes, and the few operations on them that an instruction set defines.
 *
 * Its file first sets these constants:
 *   LANES
 *   FLOAT_ROWS, FLOAT_VECTORS   the float product's register tile
 *   INT8_ROWS, INT8_VECTORS     that of the product of blocks; or RUN_ROWS, if the file defines TAKES_RUNS
 *   PARTIAL_LIMIT               the largest sum of pairs of products that dot_add holds; 0 for any
 *   BYTE_BIAS                   128 if dot_add takes unsigned codes, 0 if signed
 */
#pragma once
#include "../layout.h"

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t StoredWords __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Word __attribute__((may_alias));

enum { PANEL_VECTORS = NM_PANEL / LANES, BLOCK_VECTORS = NM_BLOCK / LANES };

INLINE Words load_bytes(const uint8_t *p);
INLINE Words load_shorts(const uint8_t *p);
INLINE Floats load_halves(const uint8_t *p);
INLINE void store_halves(uint16_t *p, Floats x);
INLINE void store_bytes(int8_t *p, Ints x);
INLINE Ints nearest(Floats x);
INLINE Floats greater(Floats a, Floats b);
INLINE float reduce_max(Floats x);
INLINE float reduce_sum(Floats x);

/* a * b + c, fused wherever the CPU can. A compiler fuses the plain expression in some places and not in others, so
 * code that is compiled several times, and must give the same bits each time, says this. */
INLINE Floats multiply_add(Floats a, Floats b, Floats c);

/* Each byte, below 16, replaced by that entry of the table. */
INLINE Words look_up(const uint8_t table[16], Words indices);

/* Each lane's entry of the table. */
INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]);

/* Adds each lane's four products of a code and a signed value to a partial sum. */
INLINE Ints dot_add(Ints partial, Words codes, Words values);

/* A partial sum as a 32-bit integer. */
INLINE Ints dot_finish(Ints partial);

#define WHOLE 0x1.8p23f /* adding it leaves the nearest integer in the low bits */

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Words splat_word(uint32_t x) { return x + (Words){0}; }
INLINE Floats to_floats(Words x) { return __builtin_convertvector((Ints)x, Floats); }
INLINE Floats swap_neighbours(Floats x) {
    typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
    return (Floats)((Pairs)x << 32 | (Pairs)x >> 32);
}

INLINE Words load_words(const void *p) { return *(const StoredWords *)p; }
INLINE void store_words(void *p, Words x) { *(StoredWords *)p = x; }
INLINE Floats load_floats(const void *p) { return (Floats)load_words(p); }
INLINE void store_floats(void *p, Floats x) { store_words(p, (Words)x); }

/* Makes the compiler hold the value in a register here. Left alone, it does all the multiplies of a
 * sum first, and spills them. */
INLINE Ints pinned(Ints x) {
#if defined(__aarch64__)
    __asm__("" : "+w"(x));
#elif defined(__x86_64__)
    if (sizeof x <= __BIGGEST_ALIGNMENT__) __asm__("" : "+v"(x));
#endif
    return x;
}

/* Makes the compiler load again what it has loaded before, which is cheaper than spilling it. */
INLINE void forget_memory(void) { __asm__ volatile("" ::: "memory"); }

INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask)); }

/* Moves the exponent to float32's bias. Subnormals go through an integer, which is exact. */
INLINE Floats from_half_bits(Words half) {
    Ints magnitude = (Ints)(half & 0x7FFF), bias = (112 << 23) + ((magnitude >= 0x7C00) & 112 << 23);
    Floats value =
        choose(magnitude < 0x400, to_floats((Words)magnitude) * 0x1p-24f, (Floats)((magnitude << 13) + bias));
    return (Floats)((Words)value | (half & 0x8000) << 16);
}

/* e^x as 2^n * e^r with |r| <= ln(2) / 2, to 3e-6. */
INLINE Floats unclamped_exponential(Floats x) {
    Floats shifted = x * 1.44269504f + WHOLE;
    Floats r = x - (shifted - WHOLE) * 0.69314718f;
    Floats series = 1.0f / 24 + r * (1.0f / 120);
    series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * series)));
    return series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats exponential(Floats x) { return unclamped_exponential(greater(splat(LOWEST_EXPONENT), x)); }

/* A hidden score must add exactly nothing. */
INLINE Floats exponential_or_zero(Floats x) {
    return (Floats)((Ints)unclamped_exponential(x) & ~(x < LOWEST_EXPONENT));
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-greater(splat(LOWEST_EXPONENT), x))); }
