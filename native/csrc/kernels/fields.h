/* Reads the fields of a block of LANES columns, as layout.h interleaves them. */
#pragma once
#include "vector.h"

/* A file's block in a panel, from `column` on. A 256-weight block has eight 32-weight parts. */
typedef struct {
    const uint8_t *block;
    int column, part;
    uint32_t (*numbers)[NM_PANEL]; /* of entries of a codebook, for the types that have one */
} Place;

typedef uint32_t Numbers[8][NM_PANEL];

/* Fields are named by their byte offset in the file's block. */
INLINE const uint8_t *field(Place at, int offset, int size) { return at.block + offset * NM_PANEL + at.column * size; }

INLINE Words word_at(Place at, int offset) { return load_words(field(at, offset, 4)); }
INLINE Floats half_at(Place at, int offset) { return load_halves(field(at, offset, 2)); }

/* `count` bits of byte `index` of the array at `offset`, from bit `first` on. */
INLINE Words bits_at(Place at, int offset, int index, int first, int count) {
    return word_at(at, offset + (index & ~3)) >> (8 * (index & 3) + first) & ((1u << count) - 1);
}

INLINE Words signed_byte(Words word, int index) { return (Words)((Ints)(word << (24 - 8 * index)) >> 24); }

/* From each byte of a word, `count` bits moved from bit `from` to bit `to`. */
INLINE Words plane(Words word, int from, int count, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & (0x01010101u * ((1u << count) - 1) << to);
}
