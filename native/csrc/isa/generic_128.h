/* Four lanes in the compiler's own vector types, for any little-endian CPU. */
#pragma once
#include "kernels/half.h"

enum { LANES = 4, FLOAT_ROWS = 4, FLOAT_VECTORS = 2, INT8_ROWS = 2, INT8_VECTORS = 2 };
enum { PARTIAL_LIMIT = 32767, BYTE_BIAS = 128 };

#include "kernels/vector.h"

typedef int16_t Shorts __attribute__((vector_size(16)));

INLINE Words load_bytes(const uint8_t *address) { return (Words){address[0], address[1], address[2], address[3]}; }

INLINE Words load_shorts(const uint8_t *address) {
    typedef uint16_t Four __attribute__((vector_size(8), aligned(2), may_alias));
    return __builtin_convertvector(*(const Four *)address, Words);
}

INLINE Floats load_halves(const uint8_t *address) { return from_half_bits(load_shorts(address)); }

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words){table[numbers[0]], table[numbers[1]], table[numbers[2]], table[numbers[3]]};
}

INLINE void store_halves(uint16_t *address, Floats lanes) {
    for (int i = 0; i < LANES; i++) address[i] = float_to_half(lanes[i]);
}

INLINE void store_bytes(int8_t *address, Ints lanes) {
    for (int i = 0; i < LANES; i++) address[i] = (int8_t)lanes[i];
}

INLINE Ints nearest(Floats lanes) { return (Ints)((Words)(lanes + 0x1.8p23f) - (Words)splat(0x1.8p23f)); }
INLINE Floats greater(Floats left, Floats right) { return select_lanes(left > right, left, right); }
INLINE float reduce_sum(Floats lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

INLINE Floats multiply_add(Floats left, Floats right, Floats addend) {
#ifdef __FP_FAST_FMAF
    for (int i = 0; i < LANES; i++) addend[i] = __builtin_fmaf(left[i], right[i], addend[i]);
    return addend;
#else
    return left * right + addend;
#endif
}

INLINE float reduce_max(Floats lanes) {
    lanes = greater(lanes, (Floats){lanes[2], lanes[3], lanes[0], lanes[1]});
    return lanes[0] > lanes[1] ? lanes[0] : lanes[1];
}
