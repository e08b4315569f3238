/* What is particular to each weight type: how 32 weights of LANES columns come out of a panel. */
#pragma once
#include "vector.h"

enum { QUADS = NM_BLOCK / 4 };

/* weight = scale * (code - offset) + minimum */
typedef struct {
    int groups; /* scales in 32 weights */
    int largest_code, offset;
    bool has_minimum;
} Coding;

/* Quad q holds, in each lane, one column's codes 4q to 4q + 3 as bytes. */
typedef struct {
    Words quads[QUADS];
    Floats scale[2], minimum[2];
} Unpacked;

/* A file's block in a panel, from `column` on. A 256-weight block has eight 32-weight parts. */
typedef struct {
    const uint8_t *block;
    int column, part;
} Place;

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
    case NM_MXFP4: return (Coding){1, 24, 12, false};
    default: return (Coding){1, 255, BYTE_BIAS, false};
    }
}

/* Fields are named by their byte offset in the file's block. */
INLINE const uint8_t *field(Place at, int offset, int size) {
    return at.block + offset * NM_PANEL + at.column * size;
}

INLINE Words word_at(Place at, int offset) { return load_words(field(at, offset, 4)); }
INLINE Floats half_at(Place at, int offset) { return load_halves(field(at, offset, 2)); }

/* `count` bits of byte `index` of the array at `offset`, from bit `first` on. */
INLINE Words bits_at(Place at, int offset, int index, int first, int count) {
    return word_at(at, offset + (index & ~3)) >> (8 * (index & 3) + first) & ((1u << count) - 1);
}

/* From each byte of a word, `count` bits moved from bit `from` to bit `to`. */
INLINE Words plane(Words word, int from, int count, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & (0x01010101u * ((1u << count) - 1) << to);
}

/* 16 bytes: the low nibbles are weights 0 to 15, and the high ones 16 to 31. */
INLINE void unpack_nibbles(Place at, int offset, Unpacked *out) {
    UNROLL for (int q = 0; q < QUADS; q++)
        out->quads[q] = plane(word_at(at, offset + q % 4 * 4), q / 4 * 4, 4, 0);
}

/* Bit i of a word is the fifth bit of weight i. The product spreads four bits over four bytes. */
INLINE void add_fifth_bits(Words bits, Unpacked *out) {
    UNROLL for (int q = 0; q < QUADS; q++)
        out->quads[q] |= (bits >> 4 * q & 15) * 0x02040810u & 0x10101010u;
}

/* 32 bytes, one for each weight, which the parts of a block share bit by bit. */
INLINE void add_plane(Place at, int offset, int from, int count, int to, Unpacked *out) {
    UNROLL for (int q = 0; q < QUADS; q++)
        out->quads[q] |= plane(word_at(at, offset + 4 * q), from, count, to);
}

INLINE void translate(const uint8_t table[16], Unpacked *out) {
    UNROLL for (int q = 0; q < QUADS; q++) out->quads[q] = look_up(table, out->quads[q]);
}

INLINE void unpack_iq4_codes(Place at, int offset, Unpacked *out) {
    enum { B = BYTE_BIAS + 256 };
    static const uint8_t levels[16] = {
        (B - 127) & 255, (B - 104) & 255, (B - 83) & 255, (B - 65) & 255, (B - 49) & 255, (B - 35) & 255,
        (B - 22) & 255,  (B - 10) & 255,  (B + 1) & 255,  (B + 13) & 255, (B + 25) & 255, (B + 38) & 255,
        (B + 53) & 255,  (B + 69) & 255,  (B + 89) & 255, (B + 113) & 255};
    unpack_nibbles(at, offset, out);
    translate(levels, out);
}

/* Q4_K and Q5_K: eight 6-bit scales and eight 6-bit minimums in 12 bytes. */
INLINE void unpack_k_scales(Place at, Unpacked *out) {
    int i = at.part & 3;
    Words scale, minimum;
    if (at.part < 4) {
        scale = bits_at(at, 4, i, 0, 6);
        minimum = bits_at(at, 8, i, 0, 6);
    } else {
        scale = bits_at(at, 12, i, 0, 4) | (bits_at(at, 4, i, 2, 6) & 48);
        minimum = bits_at(at, 12, i, 4, 4) | (bits_at(at, 8, i, 2, 6) & 48);
    }
    out->scale[0] = half_at(at, 0) * to_floats(scale);
    out->minimum[0] = -half_at(at, 2) * to_floats(minimum);
}

INLINE void unpack_q2_k(Place at, Unpacked *out) {
    add_plane(at, 16 + at.part / 4 * 32, at.part % 4 * 2, 2, 0, out);
    UNROLL for (int g = 0; g < 2; g++) {
        out->scale[g] = half_at(at, 80) * to_floats(bits_at(at, 0, 2 * at.part + g, 0, 4));
        out->minimum[g] = -half_at(at, 82) * to_floats(bits_at(at, 0, 2 * at.part + g, 4, 4));
    }
}

INLINE void unpack_q3_k(Place at, Unpacked *out) {
    add_plane(at, 32 + at.part / 4 * 32, at.part % 4 * 2, 2, 0, out);
    add_plane(at, 0, at.part, 1, 2, out);
    UNROLL for (int g = 0; g < 2; g++) {
        int i = 2 * at.part + g;
        Words scale = bits_at(at, 96, i % 8, i / 8 * 4, 4) | bits_at(at, 104, i % 4, i / 4 * 2, 2) << 4;
        out->scale[g] = half_at(at, 108) * to_floats(scale - 32);
    }
}

INLINE void unpack_q6_k(Place at, Unpacked *out) {
    int half = at.part / 4, quarter = at.part % 4;
    add_plane(at, 64 * half + quarter % 2 * 32, quarter / 2 * 4, 4, 0, out);
    add_plane(at, 128 + 32 * half, 2 * quarter, 2, 4, out);
    UNROLL for (int g = 0; g < 2; g++) {
        int i = 2 * at.part + g;
        Ints scale = (Ints)(word_at(at, 192 + (i & ~3)) << (24 - 8 * (i & 3))) >> 24;
        out->scale[g] = half_at(at, 208) * to_floats((Words)scale);
    }
}

INLINE void unpack_iq4_xs(Place at, Unpacked *out) {
    Words low = bits_at(at, 4, at.part / 2, at.part % 2 * 4, 4);
    Words high = load_shorts(field(at, 2, 2)) >> 2 * at.part & 3;
    out->scale[0] = half_at(at, 0) * to_floats((low | high << 4) - 32);
    unpack_iq4_codes(at, 8 + 16 * at.part, out);
}

/* The FP4 values, doubled to make integers, plus 12. The scale is a bare exponent. */
INLINE void unpack_mxfp4(Place at, Unpacked *out) {
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    out->scale[0] = (Floats)(load_bytes(field(at, 0, 1)) << 23) * 0.5f;
    unpack_nibbles(at, 1, out);
    translate(levels, out);
}

INLINE Unpacked unpack(NmType type, Place at) {
    Unpacked out = {0};
    switch (type) {
    case NM_Q4_0:
        out.scale[0] = half_at(at, 0);
        unpack_nibbles(at, 2, &out);
        break;
    case NM_Q4_1:
        out.scale[0] = half_at(at, 0), out.minimum[0] = half_at(at, 2);
        unpack_nibbles(at, 4, &out);
        break;
    case NM_Q5_0:
        out.scale[0] = half_at(at, 0);
        unpack_nibbles(at, 6, &out);
        add_fifth_bits(word_at(at, 2), &out);
        break;
    case NM_Q5_1:
        out.scale[0] = half_at(at, 0), out.minimum[0] = half_at(at, 2);
        unpack_nibbles(at, 8, &out);
        add_fifth_bits(word_at(at, 4), &out);
        break;
    case NM_Q8_0:
        out.scale[0] = half_at(at, 0);
        UNROLL for (int q = 0; q < QUADS; q++) out.quads[q] = word_at(at, 2 + 4 * q) ^ 0x01010101u * BYTE_BIAS;
        break;
    case NM_Q4_K:
        unpack_k_scales(at, &out);
        add_plane(at, 16 + at.part / 2 * 32, at.part % 2 * 4, 4, 0, &out);
        break;
    case NM_Q5_K:
        unpack_k_scales(at, &out);
        add_plane(at, 48 + at.part / 2 * 32, at.part % 2 * 4, 4, 0, &out);
        add_plane(at, 16, at.part, 1, 4, &out);
        break;
    case NM_IQ4_NL:
        out.scale[0] = half_at(at, 0);
        unpack_iq4_codes(at, 2, &out);
        break;
    case NM_Q2_K: unpack_q2_k(at, &out); break;
    case NM_Q3_K: unpack_q3_k(at, &out); break;
    case NM_Q6_K: unpack_q6_k(at, &out); break;
    case NM_IQ4_XS: unpack_iq4_xs(at, &out); break;
    case NM_MXFP4: unpack_mxfp4(at, &out); break;
    default: __builtin_trap();
    }
    return out;
}

/* The types that `unpack` knows, for switches that compile a kernel once for each. */
#define EACH_QUANTISED_TYPE(X) \
    X(NM_Q4_0) X(NM_Q4_1) X(NM_Q5_0) X(NM_Q5_1) X(NM_Q8_0) X(NM_Q2_K) X(NM_Q3_K) \
    X(NM_Q4_K) X(NM_Q5_K) X(NM_Q6_K) X(NM_IQ4_NL) X(NM_IQ4_XS) X(NM_MXFP4)

INLINE int parts_of(NmType type) { return layout_of(type).weights / NM_BLOCK; }

INLINE Place place_of(NmType type, const Panel *panel, unsigned block, int column) {
    unsigned parts = parts_of(type);
    return (Place){panel->data + block / parts * panel_bytes(type, parts), column, block % parts};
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

/* Weight `input`, of the 32, as a float. */
INLINE Floats decoded(NmType type, const Unpacked *block, int input) {
    Coding coding = coding_of(type);
    int group = input * coding.groups / NM_BLOCK, shift = 8 * (input % 4);
    Words quad = block->quads[input / 4];
    Words code = BYTE_BIAS ? quad >> shift & 255 : (Words)((Ints)(quad << (24 - shift)) >> 24);
    Floats base = coding.has_minimum ? block->minimum[group] : block->scale[group] * (float)-coding.offset;
    return to_floats(code) * block->scale[group] + base;
}
