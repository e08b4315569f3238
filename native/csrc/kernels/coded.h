/* The IQ1, IQ2 and IQ3 types. Each eight weights have an entry of a codebook, or IQ3's two, and signs. */
#pragma once
#include "../codebooks.h"
#include "fields.h"

/* `count` bits from bit `first` on, of the array at `offset`. They lie within one word. */
INLINE Words bit_field(Place at, int offset, unsigned first, int count) {
    return word_at(at, offset + first / 32 * 4) >> first % 32 & ((1u << count) - 1);
}

/* The number of the part's entry i. */
INLINE Words number_at(NmType type, Place at, int i) {
    const int part = at.part;
    switch (type) {
    case NM_IQ1_S: return bit_field(at, 2 + 4 * part, 8 * i, 8) | bit_field(at, 34, 16 * part + 3 * i, 3) << 8;
    case NM_IQ1_M: return bit_field(at, 4 * part, 8 * i, 8) | bit_field(at, 32, 16 * part + 4 * i, 3) << 8;
    case NM_IQ2_XS: return bit_field(at, 2 + 8 * part, 16 * i, 9);
    case NM_IQ2_S: return bit_field(at, 2 + 4 * part, 8 * i, 8) | bit_field(at, 66, 8 * part + 2 * i, 2) << 8;
    case NM_IQ3_S: return bit_field(at, 2 + 8 * part, 8 * i, 8) | bit_field(at, 66, 8 * part + i, 1) << 8;
    default: return bit_field(at, 2 + 8 * part, 8 * i, 8);
    }
}

/* For all of a panel's columns, well before the look-ups: one that follows its number's store at once has to wait. */
INLINE void find_numbers(NmType type, Place at) {
    const int count = is_iq3(type) ? 8 : 4;
    FOR_UNROLLED (int i = 0; i < count; i++)
        for (at.column = 0; at.column < NM_PANEL; at.column += LANES)
            store_words(&at.numbers[i][at.column], number_at(type, at, i));
    forget_memory();
}

INLINE Words entry_at(NmType type, Place at, int i) { return gather(codebook_of(type), &at.numbers[i][at.column]); }

/* Eight weights are handled as the nibbles of a word: weight i and weight i + 4 share byte i.
 * The product moves sign i to the top bit of its nibble. */
INLINE Words spread_seven(Words signs) { return signs * (Words)pinned((Ints)splat_word(0x01020408)) & 0x88888888u; }

INLINE Words spread_eight(Words signs) { return spread_seven(signs & 127) | (signs << 24 & 0x80000000u); }

/* The eighth sign makes the number of minuses even. The product adds the others up. */
INLINE Words spread_with_parity(Words signs) {
    return spread_seven(signs) | (spread_seven(signs) * 0x11111111u & 0x80000000u);
}

/* 8 in the nibble of each weight that takes the second half of the levels. */
INLINE Words flips_of(NmType type, Place at, int e) {
    const int part = at.part;
    switch (type) {
    case NM_IQ1_S: return -bit_field(at, 34, 16 * part + 15, 1) & 0x88888888u;
    case NM_IQ1_M: return -bit_field(at, 32, 16 * part + 4 * e + 3, 1) & 0x88888888u;
    case NM_IQ2_XXS: return spread_with_parity(bit_field(at, 6 + 8 * part, 7 * e, 7));
    case NM_IQ2_XS: return spread_with_parity(bit_field(at, 2 + 8 * part, 16 * e + 9, 7));
    case NM_IQ2_S: return spread_eight(bit_field(at, 34 + 4 * part, 8 * e, 8));
    case NM_IQ3_XXS: return spread_with_parity(bit_field(at, 66 + 4 * part, 7 * e, 7));
    default: return spread_eight(bit_field(at, 74 + 4 * part, 8 * e, 8));
    }
}

/* Quads 2e and 2e + 1. */
INLINE void coded_quads(NmType type, Place at, int e, Words *quads) {
    Words places = entry_at(type, at, is_iq3(type) ? 2 * e : e) | flips_of(type, at, e);
    if (is_iq3(type)) places |= entry_at(type, at, 2 * e + 1) << 4;
    FOR_UNROLLED (int q = 0; q < 2; q++) quads[q] = look_up(levels_of(type), plane(places, 4 * q, 4, 0));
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
