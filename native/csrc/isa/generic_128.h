/* Four lanes in the compiler's own vector types, for any little-endian CPU. */
#pragma once
#include "../half.h"

enum { LANES = 4, FLOAT_ROWS = 4, FLOAT_VECTORS = 2, INT8_ROWS = 2, INT8_VECTORS = 2 };
enum { PARTIAL_LIMIT = 32767, BYTE_BIAS = 128 };

#include "../kernels/vector.h"

typedef int16_t Shorts __attribute__((vector_size(16)));

INLINE Words load_bytes(const uint8_t *p) { return (Words){p[0], p[1], p[2], p[3]}; }

INLINE Words load_shorts(const uint8_t *p) {
    typedef uint16_t Four __attribute__((vector_size(8), aligned(2), may_alias));
    return __builtin_convertvector(*(const Four *)p, Words);
}

INLINE Floats load_halves(const uint8_t *p) { return from_half_bits(load_shorts(p)); }

INLINE Words gather(const uint32_t *table, const uint32_t numbers[LANES]) {
    return (Words){table[numbers[0]], table[numbers[1]], table[numbers[2]], table[numbers[3]]};
}

INLINE void store_halves(uint16_t *p, Floats x) {
    for (int i = 0; i < LANES; i++) p[i] = float_to_half(x[i]);
}

INLINE void store_bytes(int8_t *p, Ints x) {
    for (int i = 0; i < LANES; i++) p[i] = (int8_t)x[i];
}

INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + 0x1.8p23f) - (Words)splat(0x1.8p23f)); }
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE float reduce_sum(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE float reduce_max(Floats x) {
    x = greater(x, (Floats){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}
