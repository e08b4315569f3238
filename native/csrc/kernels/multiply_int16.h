/* Pages of the KV cache times many rows, in 16-bit integers, which take half the multiplies of float32.
 *
 * A stretch of up to 128 inputs has one scale for each row, and one for each column. A column's largest
 * weight becomes WEIGHT_RANGE, and a row's magnitudes add up to ROW_RANGE at most, so no sum overflows.
 * The rounding is about that of the halves in the cache.
 *
 * An instruction set that gains from this defines pair_add, and HAS_PAIR_ADD. */
#pragma once
#include "kernels.h"
#include "prefetch.h"
#include "unpack.h"
#include <math.h>

enum { PAIR_ROWS = LANES / 2 }; /* of a register tile, whose sums then take half of the registers */
enum { STRETCH_BLOCKS = 4, PAIRS = NM_BLOCK / 2, WEIGHT_RANGE = 4095, ROW_RANGE = 1 << 19 };
_Static_assert((ROW_RANGE + STRETCH_BLOCKS * NM_BLOCK * 1LL) * WEIGHT_RANGE <= INT32_MAX, "with room for the rounding");

/* Adds each lane's two products of signed 16-bit integers to a sum. */
INLINE Ints pair_add(Ints sum, Words weights, Words values);

/* Inputs i and i + 16 of a block make pair i, in rows and in weights: no lane has to move. */
INLINE Words pairs_of(Floats low, Floats high, Floats factor) {
    return ((Words)(low * factor + WHOLE) & 0xFFFF) | (Words)(high * factor + WHOLE) << 16;
}

static void prepare_int16(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int first = 0; first < blocks; first += STRETCH_BLOCKS) {
        const int end = smaller(blocks, first + STRETCH_BLOCKS);
        Floats peak = {0}, sum = {0};
        for (int b = first; b < end; b++)
            FOR_UNROLLED (int i = 0; i < PAIRS; i += LANES) {
                const float *at = in + b * in_stride + i;
                Floats low = magnitude(load_floats(at)), high = magnitude(load_floats(at + PAIRS));
                peak = greater(peak, greater(low, high)), sum += low + high;
            }
        const float by_peak = reduce_max(peak) * (1.0f / INT16_MAX), by_sum = reduce_sum(sum) * (1.0f / ROW_RANGE);
        const float scale = by_peak > by_sum ? by_peak : by_sum; /* so that a NaN is kept */
        const Floats inverse = splat(scale > 1e-30f ? 1 / scale : 0);
        for (int b = first; b < end; b++) {
            Int16Block *block = (Int16Block *)((uint8_t *)out + b * stride);
            FOR_UNROLLED (int i = 0; i < PAIRS; i += LANES) {
                const float *at = in + b * in_stride + i;
                store_words(block->pairs + i, pairs_of(load_floats(at), load_floats(at + PAIRS), inverse));
            }
            block->scale = scale;
        }
    }
}

typedef struct {
    Words pairs[STRETCH_BLOCKS][PAIRS][PANEL_VECTORS];
    Floats scales[PANEL_VECTORS];
    int blocks;
} Stretch;

/* Halves of one sign are in the order of their bits. */
INLINE void find_peaks(const Panel *panel, int first, int blocks, int16_t *restrict peaks) {
    for (int b = first; b < first + blocks; b++) {
        const int16_t *halves = (const int16_t *)float_block(NM_F16, panel, b);
        FOR_UNROLLED_BY_4 (int i = 0; i < NM_BLOCK; i++, halves += NM_PANEL)
            FOR_ROLLED (int c = 0; c < NM_PANEL; c++) {
                const int16_t bits = halves[c] & INT16_MAX;
                peaks[c] = bits > peaks[c] ? bits : peaks[c];
            }
    }
}

INLINE void round_stretch(const Panel *panel, int first, Stretch *restrict stretch) {
    int16_t peaks[NM_PANEL] = {0};
    Floats inverses[PANEL_VECTORS];
    find_peaks(panel, first, stretch->blocks, peaks);
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        Floats peak = load_halves((const uint8_t *)(peaks + v * LANES));
        stretch->scales[v] = peak * (1.0f / WEIGHT_RANGE),
        inverses[v] = (float)WEIGHT_RANGE / greater(peak, splat(1e-10f));
    }
    for (int b = 0; b < stretch->blocks; b++) {
        const uint8_t *block = float_block(NM_F16, panel, first + b);
        for (int i = 0; i < PAIRS; i++) {
            prefetch_stream(panel->later[first + b] + panel->later_bytes * i / PAIRS, 2 * CACHE_LINE);
            FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                stretch->pairs[b][i][v] = pairs_of(float_weights(NM_F16, block, i, v * LANES),
                                                   float_weights(NM_F16, block, i + PAIRS, v * LANES), inverses[v]);
        }
    }
}

/* A register tile of `rows` by FLOAT_VECTORS, from vector `first` on. */
INLINE void multiply_stretch(const Stretch *stretch, const Int16Block *in, int all_rows, int rows, int first,
                             float *tile, bool accumulate) {
    Ints sums[PAIR_ROWS][FLOAT_VECTORS] = {0};
    for (int b = 0; b < stretch->blocks; b++)
        FOR_UNROLLED (int i = 0; i < PAIRS; i++) {
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                Words values = splat_word(in[b * all_rows + r].pairs[i]);
                FOR_UNROLLED (int v = 0; v < FLOAT_VECTORS; v++)
                    sums[r][v] = pinned(pair_add(sums[r][v], stretch->pairs[b][i][first + v], values));
            }
            forget_memory();
        }
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < FLOAT_VECTORS; v++) {
            float *out = tile + r * NM_PANEL + (first + v) * LANES;
            Floats product = to_floats((Words)sums[r][v]) * stretch->scales[first + v];
            store_floats(out, multiply_add(product, splat(in[r].scale), accumulate ? load_floats(out) : splat(0)));
        }
}

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int multiply_stretch_bands(const Stretch *stretch, const Int16Block *in, int rows, int row, int height,
                                  float *tile, bool accumulate) {
    FOR_ROLLED (; row + height <= rows; row += height)
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += FLOAT_VECTORS)
            multiply_stretch(stretch, in + row, rows, height, first, tile + row * NM_PANEL, accumulate);
    return row;
}

static void multiply_int16(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    Stretch stretch;
    for (int first = 0; first < panel->blocks; first += STRETCH_BLOCKS, accumulate = true) {
        const Int16Block *in = (const Int16Block *)operand + first * rows;
        stretch.blocks = smaller(STRETCH_BLOCKS, panel->blocks - first);
        round_stretch(panel, first, &stretch);
        int row = multiply_stretch_bands(&stretch, in, rows, 0, PAIR_ROWS, tile, accumulate);
        row = multiply_stretch_bands(&stretch, in, rows, row, PAIR_ROWS / 2, tile, accumulate);
        multiply_stretch_bands(&stretch, in, rows, row, 1, tile, accumulate);
    }
}
