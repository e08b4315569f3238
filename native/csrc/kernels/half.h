/* Converts one IEEE half at a time, with no help from the CPU. */
#pragma once
#include "base.h"

INLINE float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float half_to_float(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFF;
    const uint32_t bias = magnitude >= 0x7C00 ? 224u << 23 : 112u << 23;
    const float value = magnitude < 0x400 ? magnitude * 0x1p-24f : bits_to_float((magnitude << 13) + bias);
    return half & 0x8000 ? -value : value;
}

/* Rounds to nearest, ties to even. */
INLINE uint16_t float_to_half(float value) {
    const uint32_t bits = float_to_bits(value);
    const uint32_t sign = bits >> 16 & 0x8000;
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    if (magnitude >= 0x477FF000) return sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00);
    /* Below 2^-14 a half counts steps of 2^-24, which is also the last bit of 0.5f. */
    if (magnitude < 113u << 23) return sign | (float_to_bits(bits_to_float(magnitude) + 0.5f) - float_to_bits(0.5f));
    return sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}
