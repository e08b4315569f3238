/* Vectors of LANES 32-bit lanes, and the few operations on them that an instruction set defines.
 *
 * The headers that include this one are templates. Each instruction set's file compiles them again, after it has set
 * these constants:
 *   LANES
 *   FLOAT_ROWS, FLOAT_VECTORS   the float product's register tile
 *   INT8_ROWS, INT8_VECTORS     the register tile of multiply_blocks.h; or RUN_ROWS, if the file defines TAKES_RUNS
 *   PARTIAL_LIMIT               the largest sum of pairs of products that dot_add holds, or 0 for any
 *   BYTE_BIAS                   128 if dot_add takes unsigned codes, and 0 if it takes signed codes
 */
#pragma once
#include "kernels/layout.h"

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t StoredWords __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Word __attribute__((may_alias));

enum { PANEL_VECTORS = NM_PANEL / LANES, BLOCK_VECTORS = NM_BLOCK / LANES };

/* These loads widen one value for each lane, and the stores narrow one. */
INLINE Words load_bytes(const uint8_t *address);
INLINE Words load_shorts(const uint8_t *address);
INLINE Floats load_halves(const uint8_t *address);
INLINE void store_halves(uint16_t *address, Floats lanes);
INLINE void store_bytes(int8_t *address, Ints lanes);

INLINE Ints nearest(Floats lanes);
INLINE Floats greater(Floats left, Floats right);
INLINE float reduce_max(Floats lanes);
INLINE float reduce_sum(Floats lanes);

/* Returns left * right + addend, fused wherever the CPU can. A compiler fuses the plain expression in some places and
 * not in others. So code that is compiled several times, and must give the same bits each time, calls this. */
INLINE Floats multiply_add(Floats left, Floats right, Floats addend);

/* Replaces each byte, which is below 16, by that entry of the table. */
INLINE Words look_up(const uint8_t table[16], Words indices);

/* Returns each lane's entry of the table. */
INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]);

/* Adds each lane's four products of a code and a signed value to a partial sum. */
INLINE Ints dot_add(Ints partial, Words codes, Words values);

/* Returns a partial sum as a 32-bit integer. */
INLINE Ints dot_finish(Ints partial);

#define ROUNDING_ADDEND 0x1.8p23f /* Adding this leaves the nearest integer in a float's low bits. */

INLINE Floats magnitude(Floats lanes) { return (Floats)((Words)lanes & 0x7FFFFFFF); }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Words splat_word(uint32_t value) { return value + (Words){0}; }
INLINE Floats to_floats(Words lanes) { return __builtin_convertvector((Ints)lanes, Floats); }
INLINE Floats swap_neighbours(Floats lanes) {
    typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
    return (Floats)((Pairs)lanes << 32 | (Pairs)lanes >> 32);
}

/* An infinity in the KV cache would turn 0 * value into NaN. */
INLINE Floats kept_finite(Floats lanes, float largest) {
    const Floats lowest = splat(-largest);
    return -greater(lowest, -greater(lowest, lanes));
}

INLINE Words load_words(const void *address) { return *(const StoredWords *)address; }
INLINE void store_words(void *address, Words lanes) { *(StoredWords *)address = lanes; }
INLINE Floats load_floats(const void *address) { return (Floats)load_words(address); }
INLINE void store_floats(void *address, Floats lanes) { store_words(address, (Words)lanes); }

/* Makes the compiler hold the value in a register here. Left alone, the compiler does all the multiplies of a sum
 * first, and spills them. */
INLINE Ints pinned(Ints lanes) {
#if defined(__aarch64__)
    __asm__("" : "+w"(lanes));
#elif defined(__x86_64__) && defined(__clang__)
    __asm__("" : "+v"(lanes));
#elif defined(__x86_64__)
    /* In the tests' stand-in build, vectors are wider than any register. */
    if (sizeof lanes <= __BIGGEST_ALIGNMENT__) __asm__("" : "+v"(lanes));
#endif
    return lanes;
}

/* Makes the compiler load again what it has loaded before, which is cheaper than spilling it. */
INLINE void forget_memory(void) { __asm__ volatile("" ::: "memory"); }

INLINE Floats select_lanes(Ints mask, Floats if_set, Floats if_clear) {
    return (Floats)(((Ints)if_set & mask) | ((Ints)if_clear & ~mask));
}

/* Moves the exponent to float32's bias. Subnormals go through an integer, which is exact. */
INLINE Floats from_half_bits(Words half) {
    Ints magnitude = (Ints)(half & 0x7FFF);
    Ints bias = (112 << 23) + ((magnitude >= 0x7C00) & 112 << 23);
    Floats value =
        select_lanes(magnitude < 0x400, to_floats((Words)magnitude) * 0x1p-24f, (Floats)((magnitude << 13) + bias));
    return (Floats)((Words)value | (half & 0x8000) << 16);
}

/* Computes e^x as 2^n * e^rest, where |rest| <= ln(2) / 2. The relative error is 3e-6. */
INLINE Floats unclamped_exponential(Floats lanes) {
    Floats shifted = lanes * 1.44269504f + ROUNDING_ADDEND;
    Floats rest = lanes - (shifted - ROUNDING_ADDEND) * 0.69314718f;
    Floats series = 1.0f / 24 + rest * (1.0f / 120);
    series = 1.0f + rest * (1.0f + rest * (0.5f + rest * (1.0f / 6 + rest * series)));
    return series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats exponential(Floats lanes) { return unclamped_exponential(greater(splat(LOWEST_EXPONENT), lanes)); }

/* A masked score must add exactly nothing. */
INLINE Floats exponential_or_zero(Floats lanes) {
    return (Floats)((Ints)unclamped_exponential(lanes) & ~(lanes < LOWEST_EXPONENT));
}

INLINE Floats sigmoid(Floats lanes) { return 1.0f / (1.0f + exponential(-greater(splat(LOWEST_EXPONENT), lanes))); }
