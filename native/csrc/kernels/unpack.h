/* What is particular to each weight type: how 32 weights of LANES columns come out of a panel. */
#pragma once
#include "coded.h"
#include "kernels.h"

/* weight = scale * (code - offset) + minimum */
typedef struct {
    int groups; /* scales in 32 weights */
    int largest_code, offset;
    bool has_minimum;
} Coding;

typedef struct {
    Floats scale, minimum;
} Scales;

INLINE Coding coding_of(NmType type) {
    switch (type) {
    case NM_Q4_0: return (Coding){1, 15, 8, false};
    case NM_Q4_K:
    case NM_Q4_1: return (Coding){1, 15, 0, true};
    case NM_Q5_0: return (Coding){1, 31, 16, false};
    case NM_Q5_K:
    case NM_Q5_1: return (Coding){1, 31, 0, true};
    case NM_Q2_K: return (Coding){2, 3, 0, true};
    case NM_Q3_K: return (Coding){2, 7, 4, false};
    case NM_Q6_K: return (Coding){2, 63, 32, false};
    case NM_IQ1_S: return (Coding){1, 18, IQ1_OFFSET, false};
    case NM_IQ1_M: return (Coding){2, 18, IQ1_OFFSET, false};
    case NM_IQ2_XXS: return (Coding){1, 2 * IQ2_OFFSET, IQ2_OFFSET, false};
    case NM_IQ2_XS:
    case NM_IQ2_S: return (Coding){2, 2 * IQ2_OFFSET, IQ2_OFFSET, false};
    case NM_IQ3_XXS: return (Coding){1, 2 * IQ3_XXS_OFFSET, IQ3_XXS_OFFSET, false};
    case NM_IQ3_S: return (Coding){1, 2 * IQ3_S_OFFSET, IQ3_S_OFFSET, false};
    case NM_MXFP4: return (Coding){1, 24, 12, false};
    default: return (Coding){1, 255, BYTE_BIAS, false};
    }
}

/* From 16 bytes whose low nibbles are weights 0 to 15, and whose high ones are 16 to 31. */
INLINE Words nibbles(Place at, int offset, int q, int to) {
    return plane(word_at(at, offset + q % 4 * 4), q / 4 * 4, 4, to);
}

/* From a word whose bit i is the fifth bit of weight i. The product spreads four bits over four bytes. */
INLINE Words fifth_bits(Place at, int offset, int q, int lift) {
    return (word_at(at, offset) >> 4 * q & 15) * (0x02040810u << lift) & 0x10101010u << lift;
}

/* From 32 bytes, one for each weight, which the parts of a block share bit by bit. */
INLINE Words shared_bits(Place at, int offset, int q, int from, int count, int to) {
    return plane(word_at(at, offset + 4 * q), from, count, to);
}

INLINE Words iq4_codes(Words indices) {
    enum { B = BYTE_BIAS + 256 };
    static const uint8_t levels[16] = {(B - 127) & 255, (B - 104) & 255, (B - 83) & 255, (B - 65) & 255,
                                       (B - 49) & 255,  (B - 35) & 255,  (B - 22) & 255, (B - 10) & 255,
                                       (B + 1) & 255,   (B + 13) & 255,  (B + 25) & 255, (B + 38) & 255,
                                       (B + 53) & 255,  (B + 69) & 255,  (B + 89) & 255, (B + 113) & 255};
    return look_up(levels, indices);
}

/* The FP4 values, doubled to make integers, plus 12. */
INLINE Words fp4_codes(Words indices) {
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(levels, indices);
}

/* Quad q has, in each lane, one column's codes 4q to 4q + 3 as bytes, each shifted left by `lift` bits. */
INLINE Words quad_of(NmType type, Place at, int q, int lift) {
    const int part = at.part;
    switch (type) {
    case NM_Q4_0: return nibbles(at, 2, q, lift);
    case NM_Q4_1: return nibbles(at, 4, q, lift);
    case NM_Q5_0: return nibbles(at, 6, q, lift) | fifth_bits(at, 2, q, lift);
    case NM_Q5_1: return nibbles(at, 8, q, lift) | fifth_bits(at, 4, q, lift);
    case NM_Q8_0: return word_at(at, 2 + 4 * q) ^ 0x01010101u * BYTE_BIAS;
    case NM_Q2_K: return shared_bits(at, 16 + part / 4 * 32, q, part % 4 * 2, 2, lift);
    case NM_Q3_K:
        return shared_bits(at, 32 + part / 4 * 32, q, part % 4 * 2, 2, lift) | shared_bits(at, 0, q, part, 1, 2 + lift);
    case NM_Q4_K: return shared_bits(at, 16 + part / 2 * 32, q, part % 2 * 4, 4, lift);
    case NM_Q5_K:
        return shared_bits(at, 48 + part / 2 * 32, q, part % 2 * 4, 4, lift) |
               shared_bits(at, 16, q, part, 1, 4 + lift);
    case NM_Q6_K:
        return shared_bits(at, part / 4 * 64 + part % 2 * 32, q, part / 2 % 2 * 4, 4, lift) |
               shared_bits(at, 128 + part / 4 * 32, q, part % 4 * 2, 2, 4 + lift);
    case NM_IQ4_NL: return iq4_codes(nibbles(at, 2, q, 0));
    case NM_IQ4_XS: return iq4_codes(nibbles(at, 8 + 16 * part, q, 0));
    case NM_MXFP4: return fp4_codes(nibbles(at, 1, q, 0)) << lift;
    default: __builtin_trap();
    }
}

/* Q4_K and Q5_K: eight 6-bit scales and eight 6-bit minimums in 12 bytes. `which` is 0 or 1. */
INLINE Floats six_bits(Place at, int which) {
    int i = at.part % 4, own = 4 + 4 * which;
    return to_floats(at.part < 4 ? bits_at(at, own, i, 0, 6)
                                 : bits_at(at, 12, i, 4 * which, 4) | (bits_at(at, own, i, 2, 6) & 48));
}

INLINE Scales only(Floats scale) { return (Scales){.scale = scale}; }

/* Of a whole block, in a type that has no codebook. */
INLINE Scales block_scales(NmType type, Place at) {
    switch (type) {
    case NM_Q4_1:
    case NM_Q5_1: return (Scales){half_at(at, 0), half_at(at, 2)};
    case NM_Q2_K: return (Scales){half_at(at, 80), -half_at(at, 82)};
    case NM_Q3_K: return only(half_at(at, 108));
    case NM_Q4_K:
    case NM_Q5_K: return (Scales){half_at(at, 0), -half_at(at, 2)};
    case NM_Q6_K: return only(half_at(at, 208));
    case NM_MXFP4: return only((Floats)(load_bytes(field(at, 0, 1)) << 23) * 0.5f); /* a bare exponent */
    default: return only(half_at(at, 0));
    }
}

/* The whole numbers by which a group of a 256-weight block multiplies those. */
INLINE Scales steps_of(NmType type, Place at, int group) {
    const int part = at.part, i = 2 * part + group;
    switch (type) {
    case NM_Q2_K: return (Scales){to_floats(bits_at(at, 0, i, 0, 4)), to_floats(bits_at(at, 0, i, 4, 4))};
    case NM_Q3_K:
        return only(
            to_floats((bits_at(at, 96, i % 8, i / 8 * 4, 4) | bits_at(at, 104, i % 4, i / 4 * 2, 2) << 4) - 32));
    case NM_Q4_K:
    case NM_Q5_K: return (Scales){six_bits(at, 0), six_bits(at, 1)};
    case NM_Q6_K: return only(to_floats(signed_byte(word_at(at, 192 + i / 4 * 4), i % 4)));
    case NM_IQ4_XS: {
        Words high = load_shorts(field(at, 2, 2)) >> 2 * part & 3;
        return only(to_floats((bits_at(at, 4, part / 2, part % 2 * 4, 4) | high << 4) - 32));
    }
    default: return (Scales){splat(1), splat(1)};
    }
}

INLINE Scales scales_of(NmType type, Place at, int group) {
    if (is_coded(type)) return only(coded_scale(type, at, group));
    Scales whole = block_scales(type, at), steps = steps_of(type, at, group);
    return (Scales){whole.scale * steps.scale, whole.minimum * steps.minimum};
}

/* For code that is compiled once for each type. The plain types are those without a codebook. */
/* clang-format off */
#define EACH_PLAIN_TYPE(X)                                                                                             \
    X(NM_Q4_0) X(NM_Q4_1) X(NM_Q5_0) X(NM_Q5_1) X(NM_Q8_0) X(NM_Q2_K) X(NM_Q3_K) X(NM_Q4_K) X(NM_Q5_K) X(NM_Q6_K)      \
    X(NM_IQ4_NL) X(NM_IQ4_XS) X(NM_MXFP4)
#define EACH_QUANTISED_TYPE(X)                                                                                         \
    EACH_PLAIN_TYPE(X)                                                                                                 \
    X(NM_IQ1_S) X(NM_IQ1_M) X(NM_IQ2_XXS) X(NM_IQ2_XS) X(NM_IQ2_S) X(NM_IQ3_XXS) X(NM_IQ3_S)
/* clang-format on */

INLINE int parts_of(NmType type) { return layout_of(type).weights / NM_BLOCK; }

/* At the first column of 32 weights. */
INLINE Place place_of(NmType type, const Panel *panel, unsigned block, Numbers room) {
    unsigned parts = parts_of(type);
    Place at = {panel->data + block / parts * panel_bytes(type, parts), 0, block % parts, room};
    if (is_coded(type)) find_numbers(type, at);
    return at;
}

INLINE Place further(Place at, int columns) { return (Place){at.block, at.column + columns, at.part, at.numbers}; }

/* Float panels are plain [depth][NM_PANEL] arrays. */
INLINE const uint8_t *float_block(NmType type, const Panel *panel, int block) {
    return panel->data + (panel->pages ? panel->pages[block] * panel->page_bytes : block * panel_bytes(type, 1));
}

INLINE Floats float_weights(NmType type, const uint8_t *block, int input, int column) {
    int index = input * NM_PANEL + column;
    if (type == NM_F32) return load_floats(block + 4 * index);
    return type == NM_F16 ? load_halves(block + 2 * index) : (Floats)(load_shorts(block + 2 * index) << 16);
}

/* Quads 2e and 2e + 1. */
INLINE void two_quads(NmType type, Place at, int e, int lift, Words *out) {
    if (is_coded(type)) coded_quads(type, at, e, out);
    FOR_UNROLLED (int q = 0; q < 2; q++) out[q] = is_coded(type) ? out[q] << lift : quad_of(type, at, 2 * e + q, lift);
}

typedef struct {
    Words quads[QUADS];
    Scales scales[2];
} Codes;

INLINE void read_codes(NmType type, Place at, Codes *restrict out) {
    FOR_UNROLLED (int e = 0; e < QUADS / 2; e++) two_quads(type, at, e, 0, out->quads + 2 * e);
    FOR_UNROLLED (int g = 0; g < 2; g++) out->scales[g] = scales_of(type, at, g % coding_of(type).groups);
}

/* Weight `input`, of the 32, as a float. */
INLINE Floats decoded(NmType type, const Codes *codes, int input) {
    Coding coding = coding_of(type);
    Scales scales = codes->scales[input * coding.groups / NM_BLOCK];
    Words quad = codes->quads[input / 4];
    Floats code = to_floats(BYTE_BIAS ? quad >> 8 * (input % 4) & 255 : signed_byte(quad, input % 4));
    return code * scales.scale + (coding.has_minimum ? scales.minimum : scales.scale * (float)-coding.offset);
}
