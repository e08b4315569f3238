/* What is particular to each weight type: how 32 weights of LANES columns come out of a panel. */
#pragma once
#include "kernels/coded.h"
#include "kernels/kernels.h"

/* A weight is scale * (code - offset) + minimum. */
typedef struct {
    int groups; /* There are so many scales for 32 weights. */
    int largest_code;
    int offset;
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
    case NM_FP4_H: return (Coding){2, 24, 12, false};
    case NM_Q2_H: return (Coding){1, 3, 1, false};
    default: return (Coding){1, 255, BYTE_BIAS, false};
    }
}

/* Reads a quad from 16 bytes whose low nibbles are weights 0 to 15, and whose high ones are 16 to 31. */
INLINE Words nibbles(Place at, int offset, int quad, int to) {
    return plane(word_at(at, offset + quad % 4 * 4), quad / 4 * 4, 4, to);
}

/* Reads a quad from a word whose bit i is the fifth bit of weight i. The product spreads four bits over four bytes. */
INLINE Words fifth_bits(Place at, int offset, int quad, int lift) {
    /* GCC would turn a factor that it can see into twice as many shifts and additions. */
    const Words spreader = (Words)pinned((Ints)splat_word(0x02040810u << lift));
    return (word_at(at, offset) >> 4 * quad & 15) * spreader & 0x10101010u << lift;
}

/* Reads a quad from 32 bytes, one for each weight, whose bits are divided among several sub-blocks. */
INLINE Words shared_bits(Place at, int offset, int quad, int from, int count, int to) {
    return plane(word_at(at, offset + 4 * quad), from, count, to);
}

INLINE Words iq4_codes(Words indices) {
#define CODE(level) (uint8_t)(BYTE_BIAS + (level))
    static const uint8_t levels[16] = {CODE(-127), CODE(-104), CODE(-83), CODE(-65), CODE(-49), CODE(-35),
                                       CODE(-22),  CODE(-10),  CODE(1),   CODE(13),  CODE(25),  CODE(38),
                                       CODE(53),   CODE(69),   CODE(89),  CODE(113)};
#undef CODE
    return look_up(levels, indices);
}

/* The levels are the FP4 values, doubled to make integers, plus 12. */
INLINE Words fp4_codes(Words indices) {
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(levels, indices);
}

/* Returns in each lane one column's four codes from 4 * quad on, as bytes that are shifted left by `lift` bits. */
INLINE Words quad_of(NmType type, Place at, int quad, int lift) {
    const int sub_block = at.sub_block;
    switch (type) {
    case NM_Q4_0: return nibbles(at, 2, quad, lift);
    case NM_Q4_1: return nibbles(at, 4, quad, lift);
    case NM_Q5_0: return nibbles(at, 6, quad, lift) | fifth_bits(at, 2, quad, lift);
    case NM_Q5_1: return nibbles(at, 8, quad, lift) | fifth_bits(at, 4, quad, lift);
    case NM_Q8_0: return word_at(at, 2 + 4 * quad) ^ 0x01010101u * BYTE_BIAS;
    case NM_Q2_K: return shared_bits(at, 16 + sub_block / 4 * 32, quad, sub_block % 4 * 2, 2, lift);
    case NM_Q3_K:
        return shared_bits(at, 32 + sub_block / 4 * 32, quad, sub_block % 4 * 2, 2, lift) |
               shared_bits(at, 0, quad, sub_block, 1, 2 + lift);
    case NM_Q4_K: return shared_bits(at, 16 + sub_block / 2 * 32, quad, sub_block % 2 * 4, 4, lift);
    case NM_Q5_K:
        return shared_bits(at, 48 + sub_block / 2 * 32, quad, sub_block % 2 * 4, 4, lift) |
               shared_bits(at, 16, quad, sub_block, 1, 4 + lift);
    case NM_Q6_K:
        return shared_bits(at, sub_block / 4 * 64 + sub_block % 2 * 32, quad, sub_block / 2 % 2 * 4, 4, lift) |
               shared_bits(at, 128 + sub_block / 4 * 32, quad, sub_block % 4 * 2, 2, 4 + lift);
    case NM_IQ4_NL: return iq4_codes(nibbles(at, 2, quad, 0));
    case NM_IQ4_XS: return iq4_codes(nibbles(at, 8 + 16 * sub_block, quad, 0));
    case NM_MXFP4: return fp4_codes(nibbles(at, 1, quad, 0)) << lift;
    case NM_FP4_H: return fp4_codes(nibbles(at, 4, quad, 0)) << lift;
    case NM_Q2_H: return plane(word_at(at, 2 + quad % 2 * 4), quad / 2 * 2, 2, lift);
    default: __builtin_trap();
    }
}

/* Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums in 12 bytes. `which` is 1 for a minimum, or else 0. */
INLINE Floats six_bits(Place at, int which) {
    const int own = 4 + 4 * which;
    const Words four = at.sub_block < 4 ? plane(word_at(at, own), 0, 6, 0)
                                        : plane(word_at(at, 12), 4 * which, 4, 0) | plane(word_at(at, own), 6, 2, 4);
    return to_floats(four >> 8 * (at.sub_block % 4) & 255);
}

INLINE Scales without_minimum(Floats scale) { return (Scales){.scale = scale}; }

/* Returns the scales of a whole quantisation block, in a type that has no codebook. */
INLINE Scales block_scales(NmType type, Place at) {
    switch (type) {
    case NM_Q4_1:
    case NM_Q5_1: return (Scales){half_at(at, 0), half_at(at, 2)};
    case NM_Q2_K: return (Scales){half_at(at, 80), -half_at(at, 82)};
    case NM_Q3_K: return without_minimum(half_at(at, 108));
    case NM_Q4_K:
    case NM_Q5_K: return (Scales){half_at(at, 0), -half_at(at, 2)};
    case NM_Q6_K: return without_minimum(half_at(at, 208));
    case NM_MXFP4: return without_minimum((Floats)(load_bytes(field(at, 0, 1)) << 23) * 0.5f); /* It is an exponent. */
    default: return without_minimum(half_at(at, 0));
    }
}

/* Returns the whole numbers by which one group of a 256-weight quantisation block multiplies the block's scales. */
INLINE Scales steps_of(NmType type, Place at, int group) {
    const int sub_block = at.sub_block;
    const int index = 2 * sub_block + group;
    switch (type) {
    case NM_Q2_K: return (Scales){to_floats(bits_at(at, 0, index, 0, 4)), to_floats(bits_at(at, 0, index, 4, 4))};
    case NM_Q3_K:
        return without_minimum(to_floats(
            (bits_at(at, 96, index % 8, index / 8 * 4, 4) | bits_at(at, 104, index % 4, index / 4 * 2, 2) << 4) - 32));
    case NM_Q4_K:
    case NM_Q5_K: return (Scales){six_bits(at, 0), six_bits(at, 1)};
    case NM_Q6_K: return without_minimum(to_floats(signed_byte(word_at(at, 192 + index / 4 * 4), index % 4)));
    case NM_IQ4_XS: {
        Words high = load_shorts(field(at, 2, 2)) >> 2 * sub_block & 3;
        return without_minimum(to_floats((bits_at(at, 4, sub_block / 2, sub_block % 2 * 4, 4) | high << 4) - 32));
    }
    default: return (Scales){splat(1), splat(1)};
    }
}

INLINE Scales scales_of(NmType type, Place at, int group) {
    if (is_coded(type)) return without_minimum(coded_scale(type, at, group));
    if (type == NM_FP4_H) return without_minimum(half_at(at, 2 * group));
    Scales whole = block_scales(type, at);
    Scales steps = steps_of(type, at, group);
    return (Scales){whole.scale * steps.scale, whole.minimum * steps.minimum};
}

/* These list the types, for code that is compiled once for each type. The plain types are those without a codebook. */
/* clang-format off */
#define EACH_PLAIN_TYPE(X)                                                                                             \
    X(NM_Q4_0) X(NM_Q4_1) X(NM_Q5_0) X(NM_Q5_1) X(NM_Q8_0) X(NM_Q2_K) X(NM_Q3_K) X(NM_Q4_K) X(NM_Q5_K) X(NM_Q6_K)      \
    X(NM_IQ4_NL) X(NM_IQ4_XS) X(NM_MXFP4) X(NM_FP4_H) X(NM_Q2_H)
#define EACH_QUANTISED_TYPE(X)                                                                                         \
    EACH_PLAIN_TYPE(X)                                                                                                 \
    X(NM_IQ1_S) X(NM_IQ1_M) X(NM_IQ2_XXS) X(NM_IQ2_XS) X(NM_IQ2_S) X(NM_IQ3_XXS) X(NM_IQ3_S)
/* clang-format on */

INLINE int sub_blocks_of(NmType type) { return layout_of(type).weights / NM_BLOCK; }

/* Returns the place of one column of a block, from which `vectors` vectors of columns may then be read. */
INLINE Place place_of_vectors(NmType type, const Panel *panel, unsigned block, int column, int vectors,
                              Numbers numbers) {
    unsigned sub_blocks = sub_blocks_of(type);
    Place at = {panel->data + block / sub_blocks * panel_bytes(type, sub_blocks), column, block % sub_blocks, numbers};
    if (is_coded(type)) find_numbers(type, at, vectors);
    return at;
}

INLINE Place place_of(NmType type, const Panel *panel, unsigned block, Numbers numbers) {
    return place_of_vectors(type, panel, block, 0, PANEL_VECTORS, numbers);
}

/* Float panels are plain [depth][NM_PANEL] arrays. */
INLINE const uint8_t *float_block(NmType type, const Panel *panel, int block) {
    return panel->data + (panel->pages ? panel->pages[block] * panel->page_bytes : block * panel_bytes(type, 1));
}

INLINE Floats float_weights(NmType type, const uint8_t *block, int input, int column) {
    int index = input * NM_PANEL + column;
    if (type == NM_F32) return load_floats(block + 4 * index);
    return type == NM_F16 ? load_halves(block + 2 * index) : (Floats)(load_shorts(block + 2 * index) << 16);
}

/* Writes the two quads of an octet, which is eight consecutive weights. */
INLINE void two_quads(NmType type, Place at, int octet, int lift, Words *out) {
    if (is_coded(type)) coded_quads(type, at, octet, out);
    FOR_UNROLLED (int quad = 0; quad < 2; quad++)
        out[quad] = is_coded(type) ? out[quad] << lift : quad_of(type, at, 2 * octet + quad, lift);
}

typedef struct {
    Words quads[QUADS];
    Scales scales[2];
} Codes;

INLINE void read_codes(NmType type, Place at, Codes *restrict out) {
    FOR_UNROLLED (int octet = 0; octet < QUADS / 2; octet++) two_quads(type, at, octet, 0, out->quads + 2 * octet);
    FOR_UNROLLED (int group = 0; group < 2; group++)
        out->scales[group] = scales_of(type, at, group % coding_of(type).groups);
}

/* Returns weight number `input` of a block, as a float. */
INLINE Floats decoded(NmType type, const Codes *codes, int input) {
    Coding coding = coding_of(type);
    Scales scales = codes->scales[input * coding.groups / NM_BLOCK];
    Words bytes = codes->quads[input / 4];
    Floats code = to_floats(BYTE_BIAS ? bytes >> 8 * (input % 4) & 255 : signed_byte(bytes, input % 4));
    return code * scales.scale + (coding.has_minimum ? scales.minimum : scales.scale * (float)-coding.offset);
}
