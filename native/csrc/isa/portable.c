/* Kernels for any CPU, without intrinsics. */
#include "isa/generic_128.h"

INLINE Words look_up(const uint8_t table[16], Words indices) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes bytes = (Bytes)indices;
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return (Words)bytes;
}

INLINE Ints dot_add(Ints partial, Words codes, Words values) {
    Shorts even = (Shorts)(codes & 0x00FF00FF) * ((Shorts)(values << 8) >> 8);
    Shorts odd = (Shorts)(codes >> 8 & 0x00FF00FF) * ((Shorts)values >> 8);
    return (Ints)((Shorts)partial + even + odd);
}

INLINE Ints dot_finish(Ints partial) { return ((Ints)((Words)partial << 16) >> 16) + (partial >> 16); }

#define KERNELS portable_kernels
#include "kernels/table.h"
