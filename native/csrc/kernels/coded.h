/* The IQ1, IQ2 and IQ3 types. Every eight weights have their signs, and one entry of a codebook, or two in IQ3. */
#pragma once
#include "kernels/codebooks.h"
#include "kernels/fields.h"

/* Returns `count` bits of the array at `offset`, from bit `first` on. They must lie within one word. */
INLINE Words bit_field(Place at, int offset, unsigned first, int count) {
    return word_at(at, offset + first / 32 * 4) >> first % 32 & ((1u << count) - 1);
}

/* Returns the codebook number of one of the sub-block's entries. */
INLINE Words number_at(NmType type, Place at, int index) {
    const int sub_block = at.sub_block;
    switch (type) {
    case NM_IQ1_S:
        return bit_field(at, 2 + 4 * sub_block, 8 * index, 8) | bit_field(at, 34, 16 * sub_block + 3 * index, 3) << 8;
    case NM_IQ1_M:
        return bit_field(at, 4 * sub_block, 8 * index, 8) | bit_field(at, 32, 16 * sub_block + 4 * index, 3) << 8;
    case NM_IQ2_XS: return bit_field(at, 2 + 8 * sub_block, 16 * index, 9);
    case NM_IQ2_S:
        return bit_field(at, 2 + 4 * sub_block, 8 * index, 8) | bit_field(at, 66, 8 * sub_block + 2 * index, 2) << 8;
    case NM_IQ3_S:
        return bit_field(at, 2 + 8 * sub_block, 8 * index, 8) | bit_field(at, 66, 8 * sub_block + index, 1) << 8;
    default: return bit_field(at, 2 + 8 * sub_block, 8 * index, 8);
    }
}

/* Finds the numbers for some vectors of columns, well before the look-ups. A look-up that came right after the store
 * of its number would have to wait. */
INLINE void find_numbers(NmType type, Place at, int vectors) {
    const int count = is_iq3(type) ? 8 : 4;
    FOR_UNROLLED (int index = 0; index < count; index++)
        for (int v = 0; v < vectors; v++) {
            const Place place = further(at, v * LANES);
            store_words(&at.numbers[index][place.column], number_at(type, place, index));
        }
    forget_memory();
}

INLINE Words entry_at(NmType type, Place at, int index) {
    return gather(codebook_of(type), &at.numbers[index][at.column]);
}

/* Eight weights are handled as the nibbles of a word: weight i and weight i + 4 share byte i.
 * The product moves sign i to the top bit of its nibble. */
INLINE Words spread_seven(Words signs) { return signs * (Words)pinned((Ints)splat_word(0x01020408)) & 0x88888888u; }

INLINE Words spread_eight(Words signs) { return spread_seven(signs & 127) | (signs << 24 & 0x80000000u); }

/* The eighth sign makes the number of minuses even. The product adds the others up. */
INLINE Words spread_with_parity(Words signs) {
    return spread_seven(signs) | (spread_seven(signs) * 0x11111111u & 0x80000000u);
}

/* Returns 8 in the nibble of each of an octet's weights that takes the second half of the levels. */
INLINE Words flips_of(NmType type, Place at, int octet) {
    const int sub_block = at.sub_block;
    switch (type) {
    case NM_IQ1_S: return -bit_field(at, 34, 16 * sub_block + 15, 1) & 0x88888888u;
    case NM_IQ1_M: return -bit_field(at, 32, 16 * sub_block + 4 * octet + 3, 1) & 0x88888888u;
    case NM_IQ2_XXS: return spread_with_parity(bit_field(at, 6 + 8 * sub_block, 7 * octet, 7));
    case NM_IQ2_XS: return spread_with_parity(bit_field(at, 2 + 8 * sub_block, 16 * octet + 9, 7));
    case NM_IQ2_S: return spread_eight(bit_field(at, 34 + 4 * sub_block, 8 * octet, 8));
    case NM_IQ3_XXS: return spread_with_parity(bit_field(at, 66 + 4 * sub_block, 7 * octet, 7));
    default: return spread_eight(bit_field(at, 74 + 4 * sub_block, 8 * octet, 8));
    }
}

/* Writes the two quads of an octet, which is eight consecutive weights. */
INLINE void coded_quads(NmType type, Place at, int octet, Words *quads) {
    Words level_indices = entry_at(type, at, is_iq3(type) ? 2 * octet : octet) | flips_of(type, at, octet);
    if (is_iq3(type)) level_indices |= entry_at(type, at, 2 * octet + 1) << 4;
    FOR_UNROLLED (int q = 0; q < 2; q++) quads[q] = look_up(levels_of(type), plane(level_indices, 4 * q, 4, 0));
}

/* IQ1_M keeps its half in the top four bits of each of its last four shorts. */
INLINE Floats scattered_half(Place at) {
    Words early = word_at(at, 48);
    Words late = word_at(at, 52);
    return from_half_bits((early >> 12 & 15) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000));
}

INLINE Floats odd_steps(Words steps) { return to_floats(2 * steps + 1); }

INLINE Floats coded_scale(NmType type, Place at, int group) {
    const int sub_block = at.sub_block;
    const int index = 2 * sub_block + group;
    switch (type) {
    case NM_IQ1_S: return half_at(at, 0) * odd_steps(bit_field(at, 34, 16 * sub_block + 12, 3)) * 0.125f;
    case NM_IQ1_M: return scattered_half(at) * odd_steps(bit_field(at, 48, index / 4 * 16 + index % 4 * 3, 3)) * 0.125f;
    case NM_IQ2_XXS: return half_at(at, 0) * odd_steps(bit_field(at, 6 + 8 * sub_block, 28, 4)) * 0.125f;
    case NM_IQ2_XS: return half_at(at, 0) * odd_steps(bit_field(at, 66, 4 * index, 4)) * 0.125f;
    case NM_IQ2_S: return half_at(at, 0) * odd_steps(bit_field(at, 74, 4 * index, 4)) * 0.125f;
    case NM_IQ3_XXS: return half_at(at, 0) * odd_steps(bit_field(at, 66 + 4 * sub_block, 28, 4)) * 0.25f;
    default: return half_at(at, 0) * odd_steps(bit_field(at, 106, 4 * sub_block, 4));
    }
}
