/* Float weights and pages of the KV cache on tiles: a slab of the panel becomes BF16 once, and meets every row.
 *
 * BF16 has three bits fewer than F16. Where those matter, both sides are split into a rounded value and a remainder,
 * and three products are added. The fourth, of the two remainders, is too small to count. */
#include "isa/amx.h"

#include "kernels/prefetch.h"
#include "kernels/unpack.h"
#include <stdalign.h>

enum { SLAB_SLICES = 16 }; /* They take 32 KiB, which stays in L1. A split block takes two. */

typedef Words Slice[TILE_ROWS][PANEL_VECTORS];

/* The nearest BF16 value is in the upper half of the result. */
INLINE Words nearest_bf16(Floats lanes) { return (Words)lanes + 0x8000; }

INLINE Floats remainder_of(Floats lanes) { return lanes - (Floats)(nearest_bf16(lanes) & 0xFFFF0000); }

/* Inputs i and i + 16 of a block make pair i, in rows and in weights: no lane has to move. */
INLINE Words bf16_pairs(Floats low, Floats high) { return nearest_bf16(low) >> 16 | (nearest_bf16(high) & 0xFFFF0000); }

INLINE void prepare(bool is_split, const float *in, size_t in_stride, int blocks, uint8_t *out, size_t stride) {
    for (int b = 0; b < blocks; b++) {
        const Floats low = load_floats(in);
        const Floats high = load_floats(in + LANES);
        store_words(out, bf16_pairs(low, high));
        if (is_split) store_words(out + TILE_BYTES, bf16_pairs(remainder_of(low), remainder_of(high)));
        in += in_stride;
        out += stride;
    }
}

void prepare_bf16(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare(false, in, in_stride, blocks, out, stride);
}

void prepare_split_bf16(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare(true, in, in_stride, blocks, out, stride);
}

INLINE void decode_floats(bool is_split, NmType type, const Panel *panel, int block, Slice *out) {
    const uint8_t *weights = float_block(type, panel, block);
    const uint8_t *ahead =
        panel->later ? panel->later[block] : ahead_of(type, panel, panel_bytes(type, block), PREFETCH_BYTES);
    const int ahead_bytes = panel->later ? panel->later_bytes : (int)panel_bytes(type, 1);
    for (int i = 0; i < TILE_ROWS; i++) {
        prefetch(ahead + ahead_bytes * i / TILE_ROWS, 2 * CACHE_LINE);
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            const Floats low = float_weights(type, weights, i, v * LANES);
            const Floats high = float_weights(type, weights, i + TILE_ROWS, v * LANES);
            out[0][i][v] = bf16_pairs(low, high);
            if (is_split) out[1][i][v] = bf16_pairs(remainder_of(low), remainder_of(high));
        }
    }
}

INLINE void multiply_band(bool is_split, Slice *slab, int blocks, const uint8_t *in, size_t block_stride, int rows,
                          float *tile, bool accumulate) {
    const size_t row_stride = piece_bytes(is_split ? SPLIT_BFLOAT16 : BFLOAT16);
    /* A band that does not fill its tiles keeps its sums here, so that nothing beyond it is overwritten. */
    alignas(CACHE_LINE) float padded[BAND_ROWS * NM_PANEL];
    float *sums = rows % TILE_ROWS ? padded : tile;
    if (accumulate && sums == padded) memcpy(padded, tile, rows * SUMS_STRIDE);
    if (accumulate) load_sums(rows, sums);
    else zero_sums(rows);
    for (int b = 0; b < blocks; b++) {
        MULTIPLY_SLICE(tdpbf16ps, in, row_stride, rows, slab[0]);
        if (is_split) {
            MULTIPLY_SLICE(tdpbf16ps, in, row_stride, rows, slab[1]);
            MULTIPLY_SLICE(tdpbf16ps, in + TILE_BYTES, row_stride, rows, slab[0]);
        }
        in += block_stride;
        slab += is_split ? 2 : 1;
    }
    store_sums(rows, sums);
    if (sums == padded) memcpy(tile, padded, rows * SUMS_STRIDE);
}

INLINE void multiply(bool is_split, const Panel *panel, const uint8_t *operand, int rows, float *tile,
                     bool accumulate) {
    alignas(CACHE_LINE) Slice slab[SLAB_SLICES];
    const int block_slices = is_split ? 2 : 1;
    const int slab_blocks = SLAB_SLICES / block_slices;
    const size_t row_stride = block_slices * TILE_BYTES;
    const size_t block_stride = rows * row_stride;
    configure_tiles();
    for (int first = 0; first < panel->blocks; first += slab_blocks) {
        const int blocks = smaller(slab_blocks, panel->blocks - first);
        for (int b = 0; b < blocks; b++)
            if (panel->type == NM_F16) decode_floats(is_split, NM_F16, panel, first + b, slab + b * block_slices);
            else decode_floats(is_split, NM_BF16, panel, first + b, slab + b * block_slices);
        for (int row = 0; row < rows; row += BAND_ROWS)
            multiply_band(is_split, slab, blocks, operand + first * block_stride + row * row_stride, block_stride,
                          smaller(BAND_ROWS, rows - row), tile + row * NM_PANEL, accumulate || first);
    }
}

void multiply_bf16_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    multiply(false, panel, operand, rows, tile, accumulate);
}

void multiply_split_bf16_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    multiply(true, panel, operand, rows, tile, accumulate);
}
