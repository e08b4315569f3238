/* One row times BF16 or Q8_0 weights, on the vector unit, with the bits that the tiles would give.
 *
 * Tiles would spend as long on one row as on 16, and far longer on a core whose other hardware thread is busy.
 *
 * A tile's dot product adds up the first inputs of a block's pairs in one float, and the second inputs in another. It
 * adds those two, and then adds that to the sum. This kernel does the same. */
#include "isa/amx_bf16.h"

enum { STEPS_PER_BLOCK = QUADS / 2 };

/* Returns the weights of input `index` of a quad, as the floats that their BF16 values are. */
INLINE Floats weights_of(NmType type, Place at, int quad, int index, Q8Scale scale) {
    if (type == NM_BF16) return float_weights(type, at.block, 4 * quad + index, at.column);
    return (Floats)(q8_weights(quad_of(type, at, quad, 0), index, scale) & 0xFFFF0000);
}

INLINE void add_block(NmType type, const uint8_t *block, Words pairs, Floats *sums, PanelFetch *fetch) {
    float inputs[2][TILE_ROWS];
    store_words(inputs[0], pairs << 16);
    store_words(inputs[1], pairs & 0xFFFF0000);
    forget_memory();

    Q8Scale scales[PANEL_VECTORS] = {0};
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS && type == NM_Q8_0; v++)
        scales[v] = q8_scale((Place){.block = block, .column = v * LANES});
    Floats halves[2][PANEL_VECTORS] = {0};
    FOR_UNROLLED (int step = 0; step < STEPS_PER_BLOCK; step++) {
        fetch_step(fetch);
        FOR_UNROLLED (int i = 0; i < 4; i++)
            FOR_UNROLLED (int half = 0; half < 2; half++)
                FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
                    const Place at = {.block = block, .column = v * LANES};
                    const Floats weights = weights_of(type, at, half * STEPS_PER_BLOCK + step, i, scales[v]);
                    halves[half][v] = multiply_add(weights, splat(inputs[half][4 * step + i]), halves[half][v]);
                }
    }
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[v] += halves[0][v] + halves[1][v];
}

INLINE void multiply_row(NmType type, const Panel *panel, const uint8_t *operand, float *tile, bool accumulate) {
    PanelFetch fetch = fetch_of_next(panel, STEPS_PER_BLOCK);
    Floats sums[PANEL_VECTORS];
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[v] = accumulate ? load_floats(tile + v * LANES) : splat(0);
    FOR_ROLLED (int b = 0; b < panel->blocks; b++)
        add_block(type, panel->data + panel_bytes(type, b), load_words(operand + b * TILE_BYTES), sums, &fetch);
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) store_floats(tile + v * LANES, sums[v]);
}

void multiply_bf16_row(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    (void)rows;
    if (panel->type == NM_Q8_0) multiply_row(NM_Q8_0, panel, operand, tile, accumulate);
    else multiply_row(NM_BF16, panel, operand, tile, accumulate);
}
