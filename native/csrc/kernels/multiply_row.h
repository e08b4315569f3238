/* One row times one run of a panel, which is what generating a token needs.
 *
 * Each weight meets only one activation, so its byte goes from the registers in which it was folded straight into the
 * dot product. The bytes are those that many rows get, and integer sums are exact. So the result has the same bits. */
#pragma once
#include "kernels/fold.h"
#include "kernels/runs.h"

/* Adds the product of `in` and the run at block `first` to the tile. */
typedef void RowKernel(const Panel *panel, int first, const Int8Run *in, float *tile, Fetcher *fetcher);

/* Fetches, for the stream whose turn it is, as much as one vector of columns has in a block of 32 weights. */
INLINE void fetch_share(NmType type, Fetcher *fetcher) {
    const int bytes = panel_bytes(type, RUN_BLOCKS) / (RUN_BLOCKS * PANEL_VECTORS);
    Lookahead *stream = next_stream(fetcher);
    prefetch_stream(stream->next, bytes);
    stream->next += bytes;
}

/* Returns four activations, in every lane. */
INLINE Words input_quad(const Int8Run *in, int block, int q) {
    return splat_word(((const Word *)in->values)[block * QUADS + q]);
}

/* Two vectors of columns go side by side, with two sums each, so that no dot product waits for the one before. */
enum { ROW_VECTORS = 2 };

INLINE void add_folded_block(NmType type, const uint8_t *data, int block, const RunScales *run, const Int8Run *in,
                             Ints (*sums)[2], Fetcher *fetcher) {
    const int sub_blocks = sub_blocks_of(type);
    FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += ROW_VECTORS) {
        Folding foldings[ROW_VECTORS][2];
        FOR_UNROLLED (int v = 0; v < ROW_VECTORS; v++)
            load_foldings(type, run, block, (first + v) * LANES, foldings[v]);
        FOR_UNROLLED (int octet = 0; octet < QUADS / 2; octet++) {
            if (octet % 2 == 0) fetch_share(type, fetcher);
            FOR_UNROLLED (int v = 0; v < ROW_VECTORS; v++) {
                const Place at = {data + block / sub_blocks * panel_bytes(type, sub_blocks), (first + v) * LANES,
                                  block % sub_blocks, NULL};
                Words bytes[2];
                fold_two_quads(type, at, octet, foldings[v], BYTE_BIAS, bytes);
                FOR_UNROLLED (int q = 0; q < 2; q++)
                    sums[first + v][q] =
                        pinned(dot_add(sums[first + v][q], bytes[q], input_quad(in, block, 2 * octet + q)));
            }
        }
    }
}

INLINE void multiply_folded_row(NmType type, const Panel *panel, int first, const Int8Run *in, float *tile,
                                Fetcher *fetcher) {
    const int sub_blocks = sub_blocks_of(type);
    const uint8_t *data = panel->data + first / sub_blocks * panel_bytes(type, sub_blocks);
    RunScales run;
    folders[type].find_units(panel, first, &run);

    Ints sums[PANEL_VECTORS][2] = {0};
    if (sub_blocks > 1) {
        /* Each sub-block gets code of its own, in which its shifts are constants. */
        FOR_UNROLLED (int b = 0; b < RUN_BLOCKS; b++) add_folded_block(type, data, b, &run, in, sums, fetcher);
    } else {
        const int blocks = blocks_from(panel, first);
        FOR_ROLLED (int b = 0; b < blocks; b++) add_folded_block(type, data, b, &run, in, sums, fetcher);
    }
    FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
        add_scaled_sums(sums[v][0] + sums[v][1] + in->scales[0].correction, load_floats(&run.units[0][v * LANES]),
                        in->scales[0].scale, tile + v * LANES);
}

/* Multiplies by a type whose codes are bytes already, and whose quantisation blocks keep their own scales. */
INLINE void multiply_exact_row(NmType type, const Panel *panel, int first, const Int8Run *in, float *tile,
                               Fetcher *fetcher) {
    const int blocks = blocks_from(panel, first);
    FOR_ROLLED (int b = 0; b < blocks; b++)
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
            fetch_share(type, fetcher);
            const Place at = {panel->data + panel_bytes(type, first + b), v * LANES, 0, NULL};
            Ints sums = (Ints)splat_word(in->scales[b].correction);
            FOR_UNROLLED (int q = 0; q < QUADS; q++)
                sums = dot_add(sums, quad_of(type, at, q, 0), input_quad(in, b, q));
            add_scaled_sums(sums, block_scales(type, at).scale, in->scales[b].scale, tile + v * LANES);
        }
}

#define ROW_KERNEL(TYPE)                                                                                               \
    static void multiply_row_##TYPE(const Panel *panel, int first, const Int8Run *in, float *tile, Fetcher *fetcher) { \
        if (is_folded(TYPE)) multiply_folded_row(TYPE, panel, first, in, tile, fetcher);                               \
        else multiply_exact_row(TYPE, panel, first, in, tile, fetcher);                                                \
    }
EACH_PLAIN_TYPE(ROW_KERNEL)

/* A type with a codebook has no row kernel, because its look-ups take most of the time either way. */
#define ROW_KERNEL_ENTRY(TYPE) [TYPE] = multiply_row_##TYPE,
static RowKernel *const row_kernels[NM_TYPES] = {EACH_PLAIN_TYPE(ROW_KERNEL_ENTRY)};
