/* Float weights and pages of the KV cache on tiles: a slab of the panel becomes BF16 once, and meets every row. */
#include "amx.h"

#include "../kernels/prefetch.h"
#include "../kernels/unpack.h"
#include <stdalign.h>

enum { SLAB_BLOCKS = 16 }; /* They take 32 KiB, which stays in L1. */

typedef Words Pairs[TILE_ROWS][PANEL_VECTORS];

/* Two BF16 values a lane, rounded to nearest. */
INLINE Words bf16_pairs(Floats low, Floats high) {
    return ((Words)low + 0x8000) >> 16 | (((Words)high + 0x8000) & 0xFFFF0000);
}

/* Inputs i and i + 16 of a block make pair i, here and in the weights: no lane has to move. */
void prepare_bf16(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++, in += in_stride)
        store_words((uint8_t *)out + b * stride, bf16_pairs(load_floats(in), load_floats(in + LANES)));
}

INLINE void decode_floats(NmType type, const Panel *panel, int block, Pairs out) {
    const uint8_t *weights = float_block(type, panel, block);
    const uint8_t *ahead =
        panel->later ? panel->later[block] : ahead_of(type, panel, panel_bytes(type, block), PREFETCH_BYTES);
    const int ahead_bytes = panel->later ? panel->later_bytes : (int)panel_bytes(type, 1);
    for (int i = 0; i < TILE_ROWS; i++) {
        prefetch(ahead + ahead_bytes * i / TILE_ROWS, 2 * CACHE_LINE);
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            out[i][v] = bf16_pairs(float_weights(type, weights, i, v * LANES),
                                   float_weights(type, weights, i + TILE_ROWS, v * LANES));
    }
}

static void multiply_band(Pairs *slab, int blocks, const uint8_t *in, size_t block_stride, int rows, float *tile,
                          bool accumulate) {
    /* A band that does not fill its tiles keeps its sums here, so that nothing beyond it is overwritten. */
    alignas(CACHE_LINE) float padded[BAND_ROWS * NM_PANEL];
    float *sums = rows % TILE_ROWS ? padded : tile;
    if (accumulate && sums == padded) memcpy(padded, tile, rows * SUMS_STRIDE);
    if (accumulate) load_sums(rows, sums);
    else zero_sums(rows);
    for (int b = 0; b < blocks; b++) MULTIPLY_SLICE(tdpbf16ps, in + b * block_stride, TILE_BYTES, rows, slab[b]);
    store_sums(rows, sums);
    if (sums == padded) memcpy(tile, padded, rows * SUMS_STRIDE);
}

void multiply_bf16_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    alignas(CACHE_LINE) Pairs slab[SLAB_BLOCKS];
    const size_t block_stride = (size_t)rows * TILE_BYTES;
    configure_tiles();
    for (int first = 0; first < panel->blocks; first += SLAB_BLOCKS) {
        const int blocks = smaller(SLAB_BLOCKS, panel->blocks - first);
        const uint8_t *in = (const uint8_t *)operand + first * block_stride;
        for (int b = 0; b < blocks; b++)
            if (panel->type == NM_F16) decode_floats(NM_F16, panel, first + b, slab[b]);
            else decode_floats(NM_BF16, panel, first + b, slab[b]);
        for (int row = 0; row < rows; row += BAND_ROWS)
            multiply_band(slab, blocks, in + row * TILE_BYTES, block_stride, smaller(BAND_ROWS, rows - row),
                          tile + row * NM_PANEL, accumulate || first);
    }
}
