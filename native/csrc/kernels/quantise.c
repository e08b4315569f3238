#include "kernels/quantise.h"
#include "kernels/half.h"
#include <math.h>

INLINE void widen(NmType type, const uint8_t *in, int count, float *out) {
    const uint16_t *shorts = (const uint16_t *)in;
    if (type == NM_F32) {
        memcpy(out, in, count * sizeof(float));
    } else if (type == NM_BF16) {
        for (int i = 0; i < count; i++) out[i] = bits_to_float((uint32_t)shorts[i] << 16);
    } else {
        for (int i = 0; i < count; i++) out[i] = half_to_float(shorts[i]);
    }
}

/* Integers order like the floats that they spell, and the compiler can vectorise their maximum. */
static float largest_magnitude(const float *values) {
    int32_t peak = 0;
    for (int i = 0; i < NM_BLOCK; i++) peak = larger(peak, float_to_bits(values[i]) & 0x7FFFFFFF);
    return bits_to_float(peak);
}

/* Writes a quantisation block's scale, and returns the scale's inverse. */
static float store_scale(float scale, uint8_t *out) {
    uint16_t half = float_to_half(scale);
    memcpy(out, &half, sizeof half);
    return fabsf(scale) > 1e-30f ? 1 / scale : 0;
}

/* Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits. */
static int32_t nearest(float value) { return (int32_t)(float_to_bits(value + 0x1.8p23f) - float_to_bits(0x1.8p23f)); }

static void to_q8_0(const float *restrict values, uint8_t *restrict out) {
    float inverse = store_scale(largest_magnitude(values) / 127, out);
    for (int i = 0; i < NM_BLOCK; i++) out[2 + i] = (uint8_t)nearest(values[i] * inverse);
}

/* The weight furthest from zero becomes -8, the one code that has no opposite. */
static void to_q4_0(const float *restrict values, uint8_t *restrict out) {
    float peak = largest_magnitude(values);
    int positives = 0;
    for (int i = 0; i < NM_BLOCK; i++) positives += values[i] == peak;
    float inverse = store_scale((positives ? peak : -peak) / -8, out);
    int codes[NM_BLOCK];
    for (int i = 0; i < NM_BLOCK; i++) codes[i] = (smaller(7, nearest(values[i] * inverse)) + 8) & 15;
    for (int i = 0; i < NM_BLOCK / 2; i++) out[2 + i] = codes[i] | codes[i + NM_BLOCK / 2] << 4;
}

void quantise(NmType from, const uint8_t *in, int count, NmType to, uint8_t *out) {
    if (to == NM_F32) {
        widen(from, in, count, (float *)out);
        return;
    }
    const size_t in_bytes = column_bytes(from, NM_BLOCK);
    const size_t out_bytes = column_bytes(to, NM_BLOCK);
    for (int block = 0; block < count / NM_BLOCK; block++) {
        float values[NM_BLOCK];
        widen(from, in + block * in_bytes, NM_BLOCK, values);
        if (to == NM_Q8_0) to_q8_0(values, out + block * out_bytes);
        else to_q4_0(values, out + block * out_bytes);
    }
}
