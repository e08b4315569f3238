/* Rounds floats and Q8_0 to the pairs of BF16 that tiles multiply. */
#pragma once
#include "isa/amx.h"

#include "kernels/unpack.h"

/* The nearest BF16 value is in the upper half of the result. */
INLINE Words nearest_bf16(Floats lanes) { return (Words)lanes + 0x8000; }

/* Returns the upper halves of `low` and `high`, as the lower and the upper half of each lane. */
INLINE Words upper_halves(Words low, Words high) {
    static const uint8_t upper_bytes[16] = {2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15};
    return (Words)_mm512_mask_shuffle_epi8((__m512i)high, 0x3333333333333333, (__m512i)low,
                                           in_each_quarter(upper_bytes));
}

/* Inputs i and i + 16 of a block make pair i, in rows and in weights. So no lane has to move. */
INLINE Words bf16_pairs(Floats low, Floats high) { return upper_halves(nearest_bf16(low), nearest_bf16(high)); }

/* One block of a panel, as two tiles side by side. */
typedef Words Slice[TILE_ROWS][PANEL_VECTORS];

/* A weight of Q8_0 is cut off to BF16, which is cheaper than rounding it. The cut takes this share of a value on
 * average, so the scale is first made larger by as much. */
#define AVERAGE_CUT (1.0f / 354)

#define BYTE_CARRIER 32768.0f /* The second byte of this float counts in ones. */

typedef struct {
    Floats factor, offset;
} Q8Scale;

/* The factor keeps 15 bits, so that the offset and each weight are exact before the cut. */
INLINE Q8Scale q8_scale(Place at) {
    const Floats factor = (Floats)((Words)(block_scales(NM_Q8_0, at).scale * (1 + AVERAGE_CUT)) & 0xFFFFFE00);
    return (Q8Scale){factor, factor * -(BYTE_CARRIER + BYTE_BIAS)};
}

/* Returns weight `index` of each lane's quad. Its BF16 value is the upper half of the result. */
INLINE Words q8_weights(Words quad, int index, Q8Scale scale) {
    static const uint8_t first_bytes[16] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    const Words from = (Words)in_each_quarter(first_bytes) + 0x01010101u * index;
    const __m512i carried =
        _mm512_mask_shuffle_epi8((__m512i)splat(BYTE_CARRIER), 0x2222222222222222, (__m512i)quad, (__m512i)from);
    return (Words)multiply_add((Floats)carried, scale.factor, scale.offset);
}
