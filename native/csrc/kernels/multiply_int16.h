/* Pages of the KV cache times rows, in 16-bit integers, which take half the multiplies of float32.
 *
 * A stretch of up to 128 inputs has one scale for each row, and one for each column. A column's largest
 * weight becomes WEIGHT_RANGE, and a row's magnitudes add up to ROW_RANGE at most, so no sum overflows.
 * The rounding is about that of the halves in the cache.
 *
 * A key is a column, so it is rounded once, when it is stored. Its scale is a power of two, and shares a word with the
 * stretch's first pair: 6 bits of exponent, and then 13 bits for each weight. Values are rounded for each product.
 * Rounding them once would need one scale for each token, and a small column would vanish beside a large one.
 *
 * An instruction set that gains from this defines pair_add, join_shorts, greater_shorts and HAS_PAIR_ADD. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/prefetch.h"
#include "kernels/unpack.h"
#include <math.h>

enum { PAIR_ROWS = LANES / 2 }; /* A register tile has so many rows, and its sums then take half of the registers. */
enum { STRETCH_BLOCKS = 4, PAIRS = NM_BLOCK / 2, WEIGHT_RANGE = 4095, ROW_RANGE = 1 << 19 };
/* Rounding may add to the magnitude of each of a row's inputs. */
_Static_assert((ROW_RANGE + STRETCH_BLOCKS * NM_BLOCK * 1LL) * WEIGHT_RANGE <= INT32_MAX, "no sum may overflow");

/* Adds each lane's two products of signed 16-bit integers to a sum. */
INLINE Ints pair_add(Ints sum, Words weights, Words values);

/* Joins the low halves of two words into one word. */
INLINE Words join_shorts(Words low, Words high);

/* Returns the greater of each two signed 16-bit integers. */
INLINE Words greater_shorts(Words left, Words right);

/* Inputs i and i + 16 of a block make pair i, in rows and in weights: no lane has to move. */
INLINE Words pairs_of(Floats low, Floats high, Floats factor) {
    return join_shorts((Words)multiply_add(low, factor, splat(ROUNDING_ADDEND)),
                       (Words)multiply_add(high, factor, splat(ROUNDING_ADDEND)));
}

static void prepare_int16(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int first = 0; first < blocks; first += STRETCH_BLOCKS) {
        const int end = smaller(blocks, first + STRETCH_BLOCKS);
        Floats peak = {0};
        Floats sum = {0};
        for (int b = first; b < end; b++)
            FOR_UNROLLED (int i = 0; i < PAIRS; i += LANES) {
                const float *at = in + b * in_stride + i;
                Floats low = magnitude(load_floats(at));
                Floats high = magnitude(load_floats(at + PAIRS));
                peak = greater(peak, greater(low, high));
                sum += low + high;
            }
        const float by_peak = reduce_max(peak) * (1.0f / INT16_MAX);
        const float by_sum = reduce_sum(sum) * (1.0f / ROW_RANGE);
        const float scale = by_peak > by_sum ? by_peak : by_sum; /* This order keeps a NaN. */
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

enum { KEY_BITS = 13, KEY_MASK = (1 << KEY_BITS) - 1 };
enum { LOWEST_KEY_EXPONENT = 127 - 40 }; /* This has a float's bias. */
enum { NOT_A_NUMBER = 63 };

/* Returns how far the scale's exponent is above the lowest. */
INLINE int key_exponent(const float *key, int blocks) {
    Floats peaks = {0};
    Floats spoiled = {0};
    for (int i = 0; i < blocks * NM_BLOCK; i += LANES) {
        peaks = greater(peaks, magnitude(load_floats(key + i)));
        spoiled += load_floats(key + i) * 0.0f;
    }
    const Floats least_scale = splat(reduce_max(peaks) * (1.0f / WEIGHT_RANGE) + reduce_sum(spoiled));
    const int exponent = (((Words)least_scale)[0] >> 23 & 0xFF) + 1 - LOWEST_KEY_EXPONENT;
    return smaller(larger(exponent, 0), NOT_A_NUMBER);
}

INLINE Floats key_scales(Words exponents) {
    const Words powers = (exponents + LOWEST_KEY_EXPONENT) << 23;
    return select_lanes(exponents == NOT_A_NUMBER, splat(NAN), (Floats)powers);
}

static void round_key(const float *key, int blocks, int column, uint8_t *panel) {
    Word *out = (Word *)panel + column;
    for (int first = 0; first < blocks; first += STRETCH_BLOCKS) {
        const int end = smaller(blocks, first + STRETCH_BLOCKS);
        const uint32_t exponent = key_exponent(key + first * NM_BLOCK, end - first);
        const Floats inverse = 1.0f / key_scales(splat_word(exponent));
        for (int b = first; b < end; b++)
            FOR_UNROLLED (int i = 0; i < PAIRS; i += LANES) {
                const float *at = key + b * NM_BLOCK + i;
                const Words pairs = pairs_of(load_floats(at), load_floats(at + PAIRS), inverse);
                FOR_UNROLLED (int lane = 0; lane < LANES; lane++) out[(b * PAIRS + i + lane) * NM_PANEL] = pairs[lane];
            }
        Word *shared = &out[first * PAIRS * NM_PANEL];
        *shared = exponent << 2 * KEY_BITS | (*shared >> 16 & KEY_MASK) << KEY_BITS | (*shared & KEY_MASK);
    }
}

typedef struct {
    Words rounded[STRETCH_BLOCKS][PAIRS][PANEL_VECTORS];
    const Word *pairs; /* They lie in `rounded` or in the cache, but the first pair is always in `rounded`. */
    Floats scales[PANEL_VECTORS];
    int blocks;
    Lookahead later[STRETCH_BLOCKS];
    int lines; /* Each block fetches so many from its `later`, at each turn. */
} Stretch;

/* Finding the peaks takes one turn, and rounding takes about so many times as long. */
enum { ROUNDING_TURNS = 4 };

enum { HALF_VECTORS = NM_PANEL * sizeof(uint16_t) / sizeof(Words) }; /* These hold one half of each column. */

/* Halves of one sign are in the order of their bits. */
INLINE void find_peaks(const Panel *panel, int first, Stretch *stretch, Words *restrict peaks) {
    for (int b = 0; b < stretch->blocks; b++) {
        const uint8_t *halves = float_block(NM_F16, panel, first + b);
        fetch_lines(&stretch->later[b], stretch->lines);
        FOR_UNROLLED_BY_4 (int i = 0; i < NM_BLOCK; i++)
            FOR_UNROLLED (int v = 0; v < HALF_VECTORS; v++) {
                peaks[v] = greater_shorts(peaks[v], load_words(halves) & 0x7FFF7FFF);
                halves += sizeof(Words);
            }
    }
}

INLINE void round_stretch(const Panel *panel, int first, Stretch *restrict stretch) {
    enum { TURN_PAIRS = PAIRS / ROUNDING_TURNS };
    Words peaks[HALF_VECTORS] = {0};
    Floats inverses[PANEL_VECTORS];
    stretch->pairs = (const Word *)stretch->rounded;
    find_peaks(panel, first, stretch, peaks);
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        Floats peak = load_halves((const uint8_t *)peaks + v * LANES * sizeof(uint16_t));
        stretch->scales[v] = peak * (1.0f / WEIGHT_RANGE);
        inverses[v] = (float)WEIGHT_RANGE / greater(peak, splat(1e-10f));
    }
    for (int b = 0; b < stretch->blocks; b++) {
        const uint8_t *block = float_block(NM_F16, panel, first + b);
        FOR_ROLLED (int start = 0; start < PAIRS; start += TURN_PAIRS) {
            fetch_lines(&stretch->later[b], stretch->lines);
            FOR_UNROLLED (int i = start; i < start + TURN_PAIRS; i++)
                FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                    stretch->rounded[b][i][v] =
                        pairs_of(float_weights(NM_F16, block, i, v * LANES),
                                 float_weights(NM_F16, block, i + PAIRS, v * LANES), inverses[v]);
        }
    }
}

/* Keys are rounded already, and are read where they lie. Only their first pair has to be taken apart. */
INLINE void open_keys(const Panel *panel, int first, Stretch *restrict stretch) {
    stretch->pairs = (const Word *)float_block(NM_F16, panel, first);
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        const Words shared = load_words(stretch->pairs + v * LANES);
        const Ints low = (Ints)(shared << (32 - KEY_BITS)) >> (32 - KEY_BITS);
        const Ints high = (Ints)(shared << (32 - 2 * KEY_BITS)) >> (32 - KEY_BITS);
        stretch->rounded[0][0][v] = join_shorts((Words)low, (Words)high);
        stretch->scales[v] = key_scales(shared >> 2 * KEY_BITS);
    }
}

/* Few rows leave registers for more columns. */
INLINE int pair_vectors(int rows) { return rows <= 2 ? PANEL_VECTORS : FLOAT_VECTORS; }

/* Returns how often a register tile fetches during one block. Few rows are bound by memory, which should never rest. */
INLINE int turns_of(int rows) { return rows <= 2 ? 4 : 1; }

/* Multiplies a register tile of `rows` rows, from vector `first` on. */
INLINE void multiply_stretch(Stretch *stretch, const Int16Block *in, int all_rows, int rows, int first, float *tile,
                             bool accumulate) {
    Ints sums[PAIR_ROWS][PANEL_VECTORS] = {0};
    for (int b = 0; b < stretch->blocks; b++) {
        const Word *block = stretch->pairs + b * PAIRS * NM_PANEL;
        FOR_UNROLLED (int i = 0; i < PAIRS; i++) {
            if (i % (PAIRS / turns_of(rows)) == 0) fetch_lines(&stretch->later[b], stretch->lines);
            const Word *pairs = i == 0 && b == 0 ? (const Word *)stretch->rounded : block + i * NM_PANEL;
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                Words values = splat_word(in[b * all_rows + r].pairs[i]);
                FOR_UNROLLED (int v = 0; v < pair_vectors(rows); v++)
                    sums[r][v] = pinned(pair_add(sums[r][v], load_words(pairs + (first + v) * LANES), values));
            }
            forget_memory();
        }
    }
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < pair_vectors(rows); v++) {
            float *out = tile + r * NM_PANEL + (first + v) * LANES;
            Floats product = to_floats((Words)sums[r][v]) * stretch->scales[first + v];
            store_floats(out, multiply_add(product, splat(in[r].scale), accumulate ? load_floats(out) : splat(0)));
        }
}

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int multiply_stretch_bands(Stretch *stretch, const Int16Block *in, int rows, int row, int height, float *tile,
                                  bool accumulate) {
    FOR_ROLLED (; row + height <= rows; row += height)
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += pair_vectors(height))
            multiply_stretch(stretch, in + row, rows, height, first, tile + row * NM_PANEL, accumulate);
    return row;
}

static void multiply_int16(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    const int tile_turns = larger(turns_of(rows), rows / PAIR_ROWS * (PANEL_VECTORS / FLOAT_VECTORS));
    Stretch stretch;
    const int turns = tile_turns + (panel->is_rounded ? 0 : 1 + ROUNDING_TURNS);
    stretch.lines = divide_up(panel->later_bytes, turns * CACHE_LINE);
    for (int first = 0; first < panel->blocks; first += STRETCH_BLOCKS) {
        const Int16Block *in = (const Int16Block *)operand + first * rows;
        stretch.blocks = smaller(STRETCH_BLOCKS, panel->blocks - first);
        for (int b = 0; b < stretch.blocks; b++)
            stretch.later[b] = (Lookahead){panel->later[first + b], panel->later[first + b] + panel->later_bytes};
        if (panel->is_rounded) open_keys(panel, first, &stretch);
        else round_stretch(panel, first, &stretch);
        int row = multiply_stretch_bands(&stretch, in, rows, 0, PAIR_ROWS, tile, accumulate);
        if (PAIR_ROWS > 4) row = multiply_stretch_bands(&stretch, in, rows, row, 4, tile, accumulate);
        row = multiply_stretch_bands(&stretch, in, rows, row, 2, tile, accumulate);
        multiply_stretch_bands(&stretch, in, rows, row, 1, tile, accumulate);
        accumulate = true;
    }
}
