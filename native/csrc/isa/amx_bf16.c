/* Float weights and Q8_0 on tiles. A slab of the panel becomes BF16 and meets every row, while the next is decoded.
 *
 * Q8_0 is here because its scale changes every 32 inputs, and integer sums would have to leave the tiles that often.
 *
 * BF16 has three bits fewer than F16. Where those matter, both sides are split into a rounded value and a remainder,
 * and three products are added. The fourth, of the two remainders, is too small to count. */
#include "isa/amx_bf16.h"

#include <stdalign.h>

enum { SLAB_SLICES = 4 }; /* Two slabs take 16 KiB, which stays in L1 beside the sums. */
enum { STEP_PAIRS = 4, STEPS_PER_BLOCK = TILE_ROWS / STEP_PAIRS };

INLINE Floats remainder_of(Floats lanes) { return lanes - (Floats)(nearest_bf16(lanes) & 0xFFFF0000); }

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

/* ---- A step decodes four pairs of inputs, for all columns ---- */

INLINE void decode_floats(bool is_split, NmType type, const uint8_t *block, int step, Slice *out) {
    FOR_UNROLLED (int i = 0; i < STEP_PAIRS; i++)
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            const int pair = step * STEP_PAIRS + i;
            const Floats low = float_weights(type, block, pair, v * LANES);
            const Floats high = float_weights(type, block, pair + TILE_ROWS, v * LANES);
            out[0][pair][v] = type == NM_BF16 ? upper_halves((Words)low, (Words)high) : bf16_pairs(low, high);
            if (is_split) out[1][pair][v] = bf16_pairs(remainder_of(low), remainder_of(high));
        }
}

INLINE void decode_q8_0(const uint8_t *block, int step, Slice *out) {
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        const Place at = {.block = block, .column = v * LANES};
        const Q8Scale scale = q8_scale(at);
        const Words low = quad_of(NM_Q8_0, at, step, 0);
        const Words high = quad_of(NM_Q8_0, at, step + QUADS / 2, 0);
        FOR_UNROLLED (int i = 0; i < STEP_PAIRS; i++)
            out[0][step * STEP_PAIRS + i][v] = upper_halves(q8_weights(low, i, scale), q8_weights(high, i, scale));
    }
}

/* The decoding of one slab. */
typedef struct {
    const Panel *panel;
    PanelFetch fetch;
    int slab_blocks;
    Slice *slab;
    int first; /* The slab begins at this block. */
    Pace pace;
} Decoding;

INLINE int slices_per_block(bool is_split) { return is_split ? 2 : 1; }

INLINE void start_decoding(Decoding *decoding, int first, Slice *slab) {
    decoding->first = first;
    decoding->slab = slab;
    restart(&decoding->pace, STEPS_PER_BLOCK * smaller(decoding->slab_blocks, decoding->panel->blocks - first));
}

INLINE void decode_step(bool is_split, NmType type, Decoding *decoding) {
    const Panel *panel = decoding->panel;
    const int block = decoding->first + decoding->pace.done / STEPS_PER_BLOCK;
    const int step = decoding->pace.done % STEPS_PER_BLOCK;
    if (panel->later) {
        const int bytes = divide_up(panel->later_bytes, STEPS_PER_BLOCK);
        FOR_ROLLED (int i = 0; i < bytes; i += CACHE_LINE) prefetch_to_l2(panel->later[block] + step * bytes + i);
    } else {
        fetch_step(&decoding->fetch);
    }
    Slice *out = decoding->slab + (block - decoding->first) * slices_per_block(is_split);
    if (type == NM_Q8_0) decode_q8_0(panel->data + panel_bytes(type, block), step, out);
    else decode_floats(is_split, type, float_block(type, panel, block), step, out);
    decoding->pace.done++;
}

/* ---- The products ---- */

typedef struct {
    float *sums;
    int rows;
} Band;

/* Stores one quadrant of the band before, and puts this band's in its place. */
INLINE void hand_over(int quadrant, Band before, Band band, bool accumulate) {
    if (before.sums == band.sums) return;
    if (has_quadrant(before.rows, quadrant)) store_quadrant(quadrant, before.sums);
    if (!has_quadrant(band.rows, quadrant)) return;
    if (accumulate) load_quadrant(quadrant, band.sums);
    else zero_quadrant(quadrant);
}

INLINE void add_product(int rows, const uint8_t *in, size_t row_stride, const Slice *weights) {
    FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) {
        if (!has_quadrant(rows, quadrant)) break;
        load_factors(quadrant, in, row_stride, weights);
        add_bf16_dots(quadrant);
    }
}

/* Multiplies a band by a slab, and leaves the sums in the tiles. */
INLINE void multiply_band(bool is_split, NmType type, const Slice *slab, int blocks, const uint8_t *in,
                          size_t block_stride, Band before, Band band, bool accumulate, Decoding *decoding) {
    const size_t row_stride = slices_per_block(is_split) * TILE_BYTES;
    FOR_ROLLED (int b = 0; b < blocks; b++) {
        FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) {
            if (has_quadrant(band.rows, quadrant)) load_factors(quadrant, in, row_stride, slab);
            if (b == 0) hand_over(quadrant, before, band, accumulate);
            if (is_step_due(&decoding->pace)) decode_step(is_split, type, decoding);
            if (has_quadrant(band.rows, quadrant)) add_bf16_dots(quadrant);
        }
        if (is_split) {
            add_product(band.rows, in, row_stride, slab + 1);
            add_product(band.rows, in + TILE_BYTES, row_stride, slab);
        }
        in += block_stride;
        slab += slices_per_block(is_split);
    }
}

INLINE void multiply(bool is_split, NmType type, const Panel *panel, const uint8_t *operand, int rows, float *tile,
                     bool accumulate) {
    alignas(CACHE_LINE) Slice slabs[2][SLAB_SLICES];
    Decoding decoding = {.panel = panel,
                         .fetch = fetch_of_next(panel, STEPS_PER_BLOCK),
                         .slab_blocks = SLAB_SLICES / slices_per_block(is_split),
                         .pace = pace_for(rows)};
    start_decoding(&decoding, 0, slabs[0]);
    while (decoding.pace.done < decoding.pace.steps) decode_step(is_split, type, &decoding);

    /* A last band that does not fill its tiles keeps its sums here, so that nothing beyond it is overwritten. */
    alignas(CACHE_LINE) float padded[BAND_ROWS * NM_PANEL];
    const int first_padded = rows % TILE_ROWS ? rows - rows % BAND_ROWS : rows;
    const size_t padded_bytes = (rows - first_padded) * SUMS_STRIDE;
    if (accumulate && padded_bytes) memcpy(padded, tile + first_padded * NM_PANEL, padded_bytes);

    configure_tiles();
    const size_t row_stride = slices_per_block(is_split) * TILE_BYTES;
    Band before = {.sums = NULL, .rows = 0};
    while (decoding.pace.steps) {
        const Slice *slab = decoding.slab;
        const int first = decoding.first;
        const int blocks = decoding.pace.steps / STEPS_PER_BLOCK;
        start_decoding(&decoding, first + blocks, slab == slabs[0] ? slabs[1] : slabs[0]);
        for (int row = 0; row < rows; row += BAND_ROWS) {
            const Band band = {row < first_padded ? tile + row * NM_PANEL : padded, smaller(BAND_ROWS, rows - row)};
            const uint8_t *in = operand + ((size_t)first * rows + row) * row_stride;
            multiply_band(is_split, type, slab, blocks, in, rows * row_stride, before, band, accumulate || first > 0,
                          &decoding);
            before = band;
        }
    }
    store_band(before.rows, before.sums);
    if (padded_bytes) memcpy(tile + first_padded * NM_PANEL, padded, padded_bytes);
}

void multiply_bf16_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (panel->type == NM_Q8_0) multiply(false, NM_Q8_0, panel, operand, rows, tile, accumulate);
    else if (panel->type == NM_F16) multiply(false, NM_F16, panel, operand, rows, tile, accumulate);
    else multiply(false, NM_BF16, panel, operand, rows, tile, accumulate);
}

void multiply_split_bf16_tiles(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    multiply(true, NM_F16, panel, operand, rows, tile, accumulate);
}
