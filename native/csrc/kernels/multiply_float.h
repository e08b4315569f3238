/* Float weights, and pages of the KV cache, times float32 activations. */
#pragma once
#include "prefetch.h"
#include "unpack.h"

INLINE const uint8_t *ahead_of_block(NmType type, const Panel *panel, int block) {
    if (panel->pages) return block + 1 < panel->blocks ? float_block(type, panel, block + 1) : panel->next;
    return ahead_of(type, panel, panel_bytes(type, block), PREFETCH_BYTES);
}

/* A register tile of `rows` by `vectors`, over the panel's whole depth. */
INLINE void multiply_tile(NmType type, const Panel *panel, const float *in, int all_rows, int rows, int column,
                          int vectors, float *tile, bool accumulate, bool first) {
    const int input_bytes = panel_bytes(type, 1) / NM_BLOCK;
    Floats totals[FLOAT_ROWS][PANEL_VECTORS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < vectors; v++)
            totals[r][v] = accumulate ? load_floats(tile + r * NM_PANEL + column + v * LANES) : splat(0);
    for (int b = 0; b < panel->blocks; b++, in += all_rows * NM_BLOCK) {
        const uint8_t *block = float_block(type, panel, b);
        const uint8_t *ahead = first ? ahead_of_block(type, panel, b) : block;
        FOR_UNROLLED_BY_4 (int i = 0; i < NM_BLOCK; i++) {
            Floats weights[PANEL_VECTORS];
            prefetch(ahead + i * input_bytes, input_bytes);
            FOR_UNROLLED (int v = 0; v < vectors; v++) weights[v] = float_weights(type, block, i, column + v * LANES);
            FOR_UNROLLED (int r = 0; r < rows; r++)
                FOR_UNROLLED (int v = 0; v < vectors; v++) totals[r][v] += weights[v] * in[r * NM_BLOCK + i];
        }
    }
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < vectors; v++) store_floats(tile + r * NM_PANEL + column + v * LANES, totals[r][v]);
}

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int multiply_band(NmType type, const Panel *panel, const float *in, int rows, int row, int height, float *tile,
                         bool accumulate) {
    /* Few rows leave registers for more columns, and need them to hide the latency. */
    const int vectors = height <= 2 ? smaller(PANEL_VECTORS, 4) : FLOAT_VECTORS;
    for (; row + height <= rows; row += height)
        FOR_ROLLED (int column = 0; column < NM_PANEL; column += vectors * LANES)
            multiply_tile(type, panel, in + row * NM_BLOCK, rows, height, column, vectors, tile + row * NM_PANEL,
                          accumulate, row == 0);
    return row;
}

INLINE void multiply_bands(NmType type, const Panel *panel, const float *in, int rows, float *tile, bool accumulate) {
    int row = multiply_band(type, panel, in, rows, 0, FLOAT_ROWS, tile, accumulate);
    if (FLOAT_ROWS > 4) row = multiply_band(type, panel, in, rows, row, 4, tile, accumulate);
    row = multiply_band(type, panel, in, rows, row, 2, tile, accumulate);
    multiply_band(type, panel, in, rows, row, 1, tile, accumulate);
}

static void multiply_float(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (panel->type == NM_F16) multiply_bands(NM_F16, panel, operand, rows, tile, accumulate);
    else if (panel->type == NM_BF16) multiply_bands(NM_BF16, panel, operand, rows, tile, accumulate);
    else multiply_bands(NM_F32, panel, operand, rows, tile, accumulate);
}
