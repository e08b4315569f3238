/* Quantised weights times int8 activations, on a vector unit that adds products of bytes in 32 bits.
 *
 * A run of weights is folded into L1 once, and then meets all the rows. A single row goes to multiply_row.h, which
 * gives the same bits. The instruction set's file sets RUN_ROWS, a register tile's height. */
#pragma once
#include "kernels/fold.h"
#include "kernels/multiply_row.h"
#include "kernels/runs.h"
#include <math.h>
#include <stdalign.h>

enum { RUN_VECTORS = 2 }; /* A register tile is this wide. */
enum { FOLD_ROWS = 8 };   /* Folding a run takes about as long as multiplying it by this many rows. */

/* Rounds `blocks` blocks to bytes under one scale. A value that is not finite makes the scale NaN. */
INLINE RowScale quantise_blocks(const float *in, size_t in_stride, int blocks, int8_t *out) {
    Floats peaks = {0};
    Words spoiled = {0}; /* The loops add no floats, because each such addition would wait for the one before. */
    for (int b = 0; b < blocks; b++)
        FOR_UNROLLED (int i = 0; i < NM_BLOCK; i += LANES) {
            const Floats values = load_floats(in + b * in_stride + i);
            peaks = greater(peaks, magnitude(values));
            spoiled |= (Words)(values * 0.0f);
        }
    const float scale = reduce_max(peaks) * (1.0f / INT8_MAX);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Words totals = {0};
    for (int b = 0; b < blocks; b++)
        FOR_UNROLLED (int i = 0; i < NM_BLOCK; i += LANES) {
            const Ints bytes = nearest(load_floats(in + b * in_stride + i) * inverse);
            store_bytes(out + b * NM_BLOCK + i, bytes);
            totals += (Words)bytes;
        }
    const float total = reduce_sum(to_floats(totals) + (Floats)spoiled);
    return isnan(total) ? (RowScale){NAN, 0} : (RowScale){scale, -BYTE_BIAS * (int32_t)total};
}

INLINE void prepare_runs(bool has_one_scale, const float *in, size_t in_stride, int blocks, uint8_t *out,
                         size_t stride) {
    for (int first = 0; first < blocks; first += RUN_BLOCKS) {
        Int8Run *run = (Int8Run *)out;
        const int count = smaller(RUN_BLOCKS, blocks - first);
        const float *values = in + first * in_stride;
        if (has_one_scale) {
            run->scales[0] = quantise_blocks(values, in_stride, count, run->values);
        } else {
            for (int b = 0; b < count; b++)
                run->scales[b] = quantise_blocks(values + b * in_stride, 0, 1, run->values + b * NM_BLOCK);
        }
        if (count % 2) memset(run->values + count * NM_BLOCK, 0, NM_BLOCK);
        out += stride;
    }
}

static void prepare_long_runs(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare_runs(true, in, in_stride, blocks, out, stride);
}

static void prepare_short_runs(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare_runs(false, in, in_stride, blocks, out, stride);
}

/* A run of one panel, folded to unsigned bytes. */
typedef struct {
    alignas(CACHE_LINE) Quads quads[RUN_BLOCKS];
    RunScales scales;
    int blocks;
} Slab;

enum { MOST_CHAINS = 4 };

/* A dot product takes several cycles, so few rows need several sums each to keep the unit busy. */
INLINE int chains_for(bool has_one_scale, int rows) {
    if (!has_one_scale || rows > 3) return 1;
    return rows > 1 ? 2 : MOST_CHAINS;
}

/* Multiplies a register tile of `rows` by RUN_VECTORS, over the blocks from `first` on that share their scales. */
INLINE void multiply_span(const Slab *slab, bool has_one_scale, int first, const Int8Run *in, int rows, int column,
                          float *tile, Fetcher *fetcher) {
    const int blocks = has_one_scale ? slab->blocks : 1;
    const int chains = chains_for(has_one_scale, rows);
    Ints sums[RUN_ROWS][RUN_VECTORS][MOST_CHAINS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < RUN_VECTORS; v++)
            FOR_UNROLLED (int chain = 0; chain < chains; chain++)
                sums[r][v][chain] = (Ints)splat_word(chain ? 0 : in[r].scales[first].correction);

    int block = first;
    do {
        fetch_in_turn(fetcher, fetcher->dot_lines);
        FOR_UNROLLED (int q = 0; q < QUADS; q++) {
            Words weights[RUN_VECTORS];
            FOR_UNROLLED (int v = 0; v < RUN_VECTORS; v++)
                weights[v] = (Words)pinned((Ints)load_words(&slab->quads[block][q][column + v * LANES]));
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                const Words values = splat_word(((const Word *)in[r].values)[block * QUADS + q]);
                FOR_UNROLLED (int v = 0; v < RUN_VECTORS; v++)
                    sums[r][v][q % chains] = pinned(dot_add(sums[r][v][q % chains], weights[v], values));
            }
            forget_memory();
        }
    } while (++block < first + blocks);

    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < RUN_VECTORS; v++) {
            FOR_UNROLLED (int chain = 1; chain < chains; chain++) sums[r][v][0] += sums[r][v][chain];
            const int at = column + v * LANES;
            add_scaled_sums(sums[r][v][0], load_floats(&slab->scales.units[first][at]), in[r].scales[first].scale,
                            tile + r * NM_PANEL + at);
        }
}

/* Takes up to RUN_ROWS rows. Each height has code of its own, in which the sums are registers. */
static void multiply_run_band(const Slab *slab, bool has_one_scale, const Int8Run *in, int rows, float *tile,
                              Fetcher *fetcher) {
    FOR_UNROLLED (int height = 1; height <= RUN_ROWS; height++) {
        if (height != rows) continue;
        FOR_ROLLED (int column = 0; column < NM_PANEL; column += RUN_VECTORS * LANES)
            if (has_one_scale) {
                multiply_span(slab, true, 0, in, height, column, tile, fetcher);
            } else {
                FOR_ROLLED (int b = 0; b < slab->blocks; b++)
                    multiply_span(slab, false, b, in, height, column, tile, fetcher);
            }
    }
}

/* Folds the run at block `first`, and multiplies it by bands of nearly equal heights. */
static void multiply_run(const Panel *panel, int first, const Int8Run *in, int rows, float *tile, Fetcher *fetcher) {
    const Folder folder = folders[panel->type];
    Slab slab;
    slab.blocks = blocks_from(panel, first);
    folder.find_units(panel, first, &slab.scales);
    for (int b = 0; b < slab.blocks; b++) {
        fetch_in_turn(fetcher, fetcher->fold_lines);
        folder.fold_block(panel, first + b, &slab.scales, &slab.quads[b]);
    }

    int row = 0;
    for (int bands_left = divide_up(rows, RUN_ROWS); bands_left > 0; bands_left--) {
        const int height = bands_left > 1 ? divide_up(rows - row, bands_left) : rows - row;
        multiply_run_band(&slab, is_folded(panel->type), in + row, height, tile + row * NM_PANEL, fetcher);
        row += height;
    }
}

/* Adds to the tiles. The products take turns, run by run. */
static void add_products(const Product *products, int count, int rows, int lead) {
    const NmType type = products->panel.type;
    const size_t run_bytes = panel_bytes(type, RUN_BLOCKS);
    RowKernel *row_kernel = rows == 1 ? row_kernels[type] : NULL;
    const int bands = divide_up(rows, RUN_ROWS);
    const int passes = bands * PANEL_VECTORS / RUN_VECTORS;
    const int block_lines = divide_up(run_bytes, RUN_BLOCKS * CACHE_LINE);
    const int fold_rows = is_folded(type) ? FOLD_ROWS : 1;

    Fetcher fetcher;
    fetcher.count = count;
    fetcher.turn = 0;
    fetcher.fold_lines = divide_up(block_lines * fold_rows, fold_rows + rows);
    fetcher.dot_lines = divide_up(block_lines - fetcher.fold_lines, passes);
    for (int first = 0; first < products->panel.blocks; first += RUN_BLOCKS) {
        for (int i = 0; i < count; i++)
            fetcher.streams[i] = lookahead_after(&products[i].panel, first, run_bytes, lead);
        for (const Product *product = products; product < products + count; product++) {
            const Int8Run *in = (const Int8Run *)product->operand + first / RUN_BLOCKS * rows;
            if (row_kernel) row_kernel(&product->panel, first, in, product->tile, &fetcher);
            else multiply_run(&product->panel, first, in, rows, product->tile, &fetcher);
        }
        /* A short run leaves lines over. */
        for (int i = 0; i < count; i++)
            fetch_lines(&fetcher.streams[i], RUN_BLOCKS * block_lines + divide_up(lead, CACHE_LINE));
    }
}
