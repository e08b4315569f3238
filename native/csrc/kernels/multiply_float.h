/* Float weights, and pages of the KV cache, times float32 activations. */
#pragma once
#include "kernels/prefetch.h"
#include "kernels/unpack.h"

static void prepare_float(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++) memcpy((uint8_t *)out + b * stride, in + b * in_stride, piece_bytes(FLOAT32));
}

/* Each register tile makes a pass over the panel. The passes each fetch some of `later`, so memory never rests. */
typedef struct {
    int index;
    int bytes; /* The pass prefetches this much with each input. */
} Pass;

INLINE const uint8_t *ahead_of_block(NmType type, const Panel *panel, int block, Pass pass) {
    if (panel->later) return panel->later[block] + pass.index * pass.bytes * NM_BLOCK;
    return pass.index ? float_block(type, panel, block)
                      : ahead_of(type, panel, panel_bytes(type, block), PREFETCH_BYTES);
}

/* Multiplies a register tile of `rows` by `vectors`, over the panel's whole depth. */
INLINE void multiply_tile(NmType type, const Panel *panel, const float *in, int all_rows, int rows, int column,
                          int vectors, float *tile, bool accumulate, Pass pass) {
    const int input_bytes = panel_bytes(type, 1) / NM_BLOCK;
    Floats totals[FLOAT_ROWS][PANEL_VECTORS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < vectors; v++)
            totals[r][v] = accumulate ? load_floats(tile + r * NM_PANEL + column + v * LANES) : splat(0);
    for (int b = 0; b < panel->blocks; b++) {
        const uint8_t *block = float_block(type, panel, b);
        const uint8_t *ahead = ahead_of_block(type, panel, b, pass);
        FOR_UNROLLED_BY_4 (int i = 0; i < NM_BLOCK; i++) {
            Floats weights[PANEL_VECTORS];
            prefetch_stream(ahead, input_bytes);
            ahead += pass.bytes;
            FOR_UNROLLED (int v = 0; v < vectors; v++) weights[v] = float_weights(type, block, i, column + v * LANES);
            FOR_UNROLLED (int r = 0; r < rows; r++)
                FOR_UNROLLED (int v = 0; v < vectors; v++)
                    totals[r][v] = multiply_add(weights[v], splat(in[r * NM_BLOCK + i]), totals[r][v]);
        }
        in += all_rows * NM_BLOCK;
    }
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < vectors; v++) store_floats(tile + r * NM_PANEL + column + v * LANES, totals[r][v]);
}

/* Few rows leave registers for more columns, and need them to hide the latency. */
INLINE int float_vectors(int height) { return height <= 2 ? smaller(PANEL_VECTORS, 4) : FLOAT_VECTORS; }

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int multiply_band(NmType type, const Panel *panel, const float *in, int rows, int row, int height, float *tile,
                         bool accumulate, Pass *pass) {
    const int vectors = float_vectors(height);
    for (; row + height <= rows; row += height)
        FOR_ROLLED (int column = 0; column < NM_PANEL; column += vectors * LANES) {
            multiply_tile(type, panel, in + row * NM_BLOCK, rows, height, column, vectors, tile + row * NM_PANEL,
                          accumulate, *pass);
            pass->index++;
        }
    return row;
}

INLINE void multiply_bands(NmType type, const Panel *panel, const float *in, int rows, float *tile, bool accumulate) {
    const int heights[] = {FLOAT_ROWS, 4, 2, 1};
    int passes = 0;
    int left = rows;
    FOR_UNROLLED (int h = 0; h < 4; h++) {
        passes += left / heights[h] * (PANEL_VECTORS / float_vectors(heights[h]));
        left %= heights[h];
    }
    Pass pass = {.index = 0,
                 .bytes = panel->later ? divide_up(panel->later_bytes, passes * NM_BLOCK)
                                       : (int)column_bytes(type, NM_PANEL)};
    int row = multiply_band(type, panel, in, rows, 0, FLOAT_ROWS, tile, accumulate, &pass);
    if (FLOAT_ROWS > 4) row = multiply_band(type, panel, in, rows, row, 4, tile, accumulate, &pass);
    row = multiply_band(type, panel, in, rows, row, 2, tile, accumulate, &pass);
    multiply_band(type, panel, in, rows, row, 1, tile, accumulate, &pass);
}

static void multiply_float(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (panel->type == NM_F16) multiply_bands(NM_F16, panel, operand, rows, tile, accumulate);
    else if (panel->type == NM_BF16) multiply_bands(NM_BF16, panel, operand, rows, tile, accumulate);
    else multiply_bands(NM_F32, panel, operand, rows, tile, accumulate);
}
