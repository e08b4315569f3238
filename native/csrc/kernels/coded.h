/* The IQ1, IQ2 and IQ3 types. Each eight weights have an entry of a codebook, or IQ3's two, and signs. */
#pragma once
#include "../codebooks.h"
#include "fields.h"

/* `count` bits from bit `first` on, of the array at `offset`. They lie within one word. */
INLINE Words bit_field(Place at, int offset, int first, int count) {
    return word_at(at, offset + first / 32 * 4) >> first % 32 & ((1u << count) - 1);
}

/* The entry that quad q is of. */
INLINE Words entry_of(NmType type, Place at, int q) {
    const int part = at.part, e = q / 2, eight = 4 * part + e, quad = 8 * part + q;
    switch (type) {
    case NM_IQ1_S: return bit_field(at, 2, 8 * eight, 8) | bit_field(at, 34, 16 * part + 3 * e, 3) << 8;
    case NM_IQ1_M: return bit_field(at, 0, 8 * eight, 8) | bit_field(at, 32, 4 * eight, 3) << 8;
    case NM_IQ2_XXS: return bit_field(at, 2 + 8 * part, 8 * e, 8);
    case NM_IQ2_XS: return bit_field(at, 2 + 8 * part, 16 * e, 9);
    case NM_IQ2_S: return bit_field(at, 2 + 4 * part, 8 * e, 8) | bit_field(at, 66, 2 * eight, 2) << 8;
    case NM_IQ3_XXS: return bit_field(at, 2 + 8 * part, 8 * q, 8);
    default: return bit_field(at, 2 + 8 * part, 8 * q, 8) | bit_field(at, 66, quad, 1) << 8;
    }
}

/* The eighth sign makes the number of minuses even. */
INLINE Words with_parity(Words seven) {
    Words folded = seven ^ seven << 4;
    folded ^= folded << 2;
    return seven | ((folded ^ folded << 1) & 128);
}

/* A bit for each of eight weights. */
INLINE Words signs_of(NmType type, Place at, int e) {
    const int part = at.part;
    switch (type) {
    case NM_IQ2_XXS: return with_parity(bit_field(at, 6 + 8 * part, 7 * e, 7));
    case NM_IQ2_XS: return with_parity(bit_field(at, 2 + 8 * part, 16 * e + 9, 7));
    case NM_IQ2_S: return bit_field(at, 34 + 4 * part, 8 * e, 8);
    case NM_IQ3_XXS: return with_parity(bit_field(at, 66 + 4 * part, 7 * e, 7));
    default: return bit_field(at, 74 + 4 * part, 8 * e, 8);
    }
}

/* 8 in each byte of quad q that takes the second half of the levels. The product spreads four bits over four bytes. */
INLINE Words flips_of(NmType type, Place at, int q) {
    if (!is_iq1(type)) return (signs_of(type, at, q / 2) >> q % 2 * 4 & 15) * 0x01020408u & 0x08080808u;
    const int part = at.part;
    Words bit =
        type == NM_IQ1_S ? bit_field(at, 34, 16 * part + 15, 1) : bit_field(at, 32, 16 * part + q / 2 * 4 + 3, 1);
    return -bit & 0x08080808u;
}

INLINE Words coded_quad(NmType type, Place at, int q) {
    Words entry = gather(codebook_of(type), entry_of(type, at, q));
    Words places = is_iq3(type) ? entry : plane(entry, q % 2 * 4, 4, 0);
    return look_up(levels_of(type), places | flips_of(type, at, q));
}

/* IQ1_M keeps its half in the top four bits of each of its last four shorts. */
INLINE Floats scattered_half(Place at) {
    Words early = word_at(at, 48), late = word_at(at, 52);
    return from_half_bits((early >> 12 & 15) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000));
}

INLINE Floats odd(Words steps) { return to_floats(2 * steps + 1); }

INLINE Floats coded_scale(NmType type, Place at, int group) {
    const int part = at.part, i = 2 * part + group;
    switch (type) {
    case NM_IQ1_S: return half_at(at, 0) * odd(bit_field(at, 34, 16 * part + 12, 3)) * 0.125f;
    case NM_IQ1_M: return scattered_half(at) * odd(bit_field(at, 48, i / 4 * 16 + i % 4 * 3, 3)) * 0.125f;
    case NM_IQ2_XXS: return half_at(at, 0) * odd(bit_field(at, 6 + 8 * part, 28, 4)) * 0.125f;
    case NM_IQ2_XS: return half_at(at, 0) * odd(bit_field(at, 66, 4 * i, 4)) * 0.125f;
    case NM_IQ2_S: return half_at(at, 0) * odd(bit_field(at, 74, 4 * i, 4)) * 0.125f;
    case NM_IQ3_XXS: return half_at(at, 0) * odd(bit_field(at, 66 + 4 * part, 28, 4)) * 0.25f;
    default: return half_at(at, 0) * odd(bit_field(at, 106, 4 * part, 4));
    }
}
