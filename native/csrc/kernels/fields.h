/* Reads the fields of a quantisation block for LANES columns at once, as layout.h interleaves them. */
#pragma once
#include "kernels/vector.h"

/* A place in a panel: a quantisation block, the first of LANES columns, and one of the sub-blocks of 32 weights. */
typedef struct {
    const uint8_t *block;
    int column;
    int sub_block;
    uint32_t (*numbers)[NM_PANEL]; /* In a type with a codebook, these are the numbers of the sub-block's entries. */
} Place;

typedef uint32_t Numbers[8][NM_PANEL];

INLINE Place further(Place at, int columns) { return (Place){at.block, at.column + columns, at.sub_block, at.numbers}; }

/* Fields are named by their byte offset in the file's quantisation block. */
INLINE const uint8_t *field(Place at, int offset, int size) { return at.block + offset * NM_PANEL + at.column * size; }

INLINE Words word_at(Place at, int offset) { return load_words(field(at, offset, 4)); }
INLINE Floats half_at(Place at, int offset) { return load_halves(field(at, offset, 2)); }

/* Returns `count` bits of byte `index` of the array at `offset`, from bit `first` on. */
INLINE Words bits_at(Place at, int offset, int index, int first, int count) {
    return word_at(at, offset + (index & ~3)) >> (8 * (index & 3) + first) & ((1u << count) - 1);
}

INLINE Words signed_byte(Words word, int index) { return (Words)((Ints)(word << (24 - 8 * index)) >> 24); }

/* In each byte of a word, moves `count` bits from bit `from` to bit `to`, and clears the others. */
INLINE Words plane(Words word, int from, int count, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & (0x01010101u * ((1u << count) - 1) << to);
}
