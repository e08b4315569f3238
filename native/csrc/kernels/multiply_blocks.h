/* Quantised weights times int8 activations that have a scale for each block.
 *
 * One or two rows are bound by memory, and their weights go from the panel straight into the dot
 * products. For more rows, each block is unpacked once into L1, and then meets them all.
 * Every path adds a block by the same formula, so a row's result does not depend on its company. */
#pragma once
#include "kernels.h"
#include "prefetch.h"
#include "unpack.h"
#include <math.h>

/* Where partial sums have 16 bits, two neighbours of one sign add up to this at most. Then a pair of products with
 * whole bytes cannot overflow, and twice as many pairs of smaller codes fit one partial sum. */
enum { PAIR_RANGE = 128 };

INLINE Floats reach_of(Floats values) {
    return PARTIAL_LIMIT ? greater(magnitude(values), magnitude(values + swap_neighbours(values))) : magnitude(values);
}

INLINE void prepare_block(bool has_one_scale, const float *in, Int8Block *block) {
    enum { HALF = NM_BLOCK / 2 };
    Floats reaches[2] = {0};
    FOR_UNROLLED (int i = 0; i < NM_BLOCK; i += LANES)
        reaches[i / HALF] = greater(reaches[i / HALF], reach_of(load_floats(in + i)));
    FOR_UNROLLED (int h = 0; h < 2; h++) {
        const float scale = reduce_max(has_one_scale ? greater(reaches[0], reaches[1]) : reaches[h]) * (1.0f / 127);
        const float inverse = scale > 1e-30f ? 1 / scale : 0;
        Floats totals = {0};
        FOR_UNROLLED (int i = h * HALF; i < (h + 1) * HALF; i += LANES) {
            const Ints values = nearest(load_floats(in + i) * inverse);
            store_bytes(block->values + i, values);
            totals += to_floats((Words)values);
        }
        block->scales[h] = scale;
        block->half_sums[h] = scale * reduce_sum(totals);
    }
    block->sum = block->half_sums[0] + block->half_sums[1];
}

static void prepare_blocks(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++)
        prepare_block(true, in + b * in_stride, (Int8Block *)((uint8_t *)out + b * stride));
}

static void prepare_halves(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++)
        prepare_block(false, in + b * in_stride, (Int8Block *)((uint8_t *)out + b * stride));
}

/* The parts of a block that are scaled apart. Bounding the pairs makes the activations a little coarser, which only
 * Q8_0 is precise enough to show. A scale for each half wins that back. */
INLINE int groups_of(NmType type) { return type == NM_Q8_0 && PARTIAL_LIMIT ? 2 : coding_of(type).groups; }

/* How many quads fit one partial sum. */
INLINE int chain_of(NmType type) {
    int fits = PARTIAL_LIMIT ? PARTIAL_LIMIT / (PAIR_RANGE * coding_of(type).largest_code) : QUADS;
    return smaller(QUADS / groups_of(type), fits >= 8 ? 8 : fits >= 4 ? 4 : fits >= 2 ? 2 : 1);
}

/* A register tile: a few rows by `vectors` vectors of columns, which are `unpacked` or else `at`. */
typedef struct {
    NmType type;
    int rows, vectors;
    bool is_unpacked;
    const Codes *unpacked;
    Place at;
    const uint8_t *ahead; /* to prefetch, a little with each quad */
    int ahead_lines;
} Tile;

enum { MOST_VECTORS = 4 };
typedef Ints Sums[INT8_ROWS][MOST_VECTORS];

/* Adds the products of one chain of quads to `dots`. */
INLINE void dot_chain(Tile t, const Int8Block *in, int first, Sums dots) {
    Sums partial = {0};
    FOR_UNROLLED (int q = first; q < first + chain_of(t.type); q++) {
        int line = t.ahead_lines * q / QUADS;
        prefetch_stream(t.ahead + line * CACHE_LINE, (t.ahead_lines * (q + 1) / QUADS - line) * CACHE_LINE);
        Words codes[MOST_VECTORS];
        FOR_UNROLLED (int v = 0; v < t.vectors; v++) {
            codes[v] = t.is_unpacked ? t.unpacked[v].quads[q] : quad_of(t.type, further(t.at, v * LANES), q, 0);
            codes[v] = (Words)pinned((Ints)codes[v]);
        }
        FOR_UNROLLED (int r = 0; r < t.rows; r++) {
            Words values = splat_word(((const Word *)in[r].values)[q]);
            FOR_UNROLLED (int v = 0; v < t.vectors; v++) {
                partial[r][v] = pinned(dot_add(partial[r][v], codes[v], values));
                if (q + 1 == first + chain_of(t.type)) dots[r][v] = pinned(dots[r][v] + dot_finish(partial[r][v]));
            }
        }
        forget_memory();
    }
}

INLINE void dot_group(Tile t, const Int8Block *in, int group, Sums dots) {
    const int quads = QUADS / groups_of(t.type);
    FOR_UNROLLED (int q = 0; q < quads; q += chain_of(t.type)) dot_chain(t, in, group * quads + q, dots);
}

INLINE Floats sum_of(NmType type, const Int8Block *in, int group) {
    return (Floats)pinned((Ints)splat(groups_of(type) == 1 ? in->sum : in->half_sums[group]));
}

/* Adds a group's product to a total. `scale` and `sum` are the activations', and `dot` is theirs with the codes. */
INLINE Floats add_group(NmType type, Floats total, Ints dot, Floats scale, Floats sum, Scales weights) {
    const Coding coding = coding_of(type);
    const Floats products = to_floats((Words)dot);
    const Floats centred =
        coding.offset ? multiply_add(products, scale, sum * (float)-coding.offset) : products * scale;
    if (coding.has_minimum) total = multiply_add(sum, weights.minimum, total);
    return (Floats)pinned((Ints)multiply_add(centred, weights.scale, total));
}

INLINE void add_block(Tile t, const Int8Block *in, float *tile) {
    FOR_UNROLLED (int g = 0; g < groups_of(t.type); g++) {
        Sums dots = {0};
        Scales scales[MOST_VECTORS];
        dot_group(t, in, g, dots);
        FOR_UNROLLED (int v = 0; v < t.vectors; v++)
            scales[v] = t.is_unpacked ? t.unpacked[v].scales[g] : scales_of(t.type, further(t.at, v * LANES), g);
        FOR_UNROLLED (int r = 0; r < t.rows; r++) {
            Floats scale = splat(in[r].scales[g]), sum = sum_of(t.type, in + r, g);
            FOR_UNROLLED (int v = 0; v < t.vectors; v++) {
                float *out = tile + r * NM_PANEL + v * LANES;
                store_floats(out, add_group(t.type, load_floats(out), dots[r][v], scale, sum, scales[v]));
            }
        }
    }
}

/* The same for one row, whose totals are registers. */
INLINE void add_part(Tile t, const Int8Block *in, Floats *totals) {
    FOR_UNROLLED (int g = 0; g < groups_of(t.type); g++) {
        Sums dots = {0};
        dot_group(t, in, g, dots);
        Floats scale = splat(in->scales[g]), sum = sum_of(t.type, in, g);
        FOR_UNROLLED (int v = 0; v < t.vectors; v++) {
            const Scales weights = scales_of(t.type, further(t.at, v * LANES), g);
            totals[v] = add_group(t.type, totals[v], dots[0][v], scale, sum, weights);
        }
    }
}

/* As many vectors as leave each partial sum a register. */
INLINE int vectors_for(int rows) {
    int fit = INT8_ROWS * INT8_VECTORS / rows;
    return smaller(PANEL_VECTORS, fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
}

/* Blocks of 32 weights. The products take turns. */
INLINE void multiply_blocks(NmType type, const Product *products, int count, int rows, int lead) {
    const int vectors = vectors_for(rows), bytes = panel_bytes(type, 1), share = bytes * vectors / PANEL_VECTORS;
    for (int block = 0, blocks = products->panel.blocks, offset = 0; block < blocks; block++, offset += bytes)
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors)
            FOR_ROLLED (const Product *p = products; p < products + count; p++) {
                Tile t = {type,
                          rows,
                          vectors,
                          .at = {p->panel.data + offset, first * LANES, 0, NULL},
                          .ahead = ahead_of(type, &p->panel, offset + first / vectors * share, lead),
                          .ahead_lines = divide_up(share, CACHE_LINE)};
                add_block(t, (const Int8Block *)p->operand + block * rows, p->tile + first * LANES);
            }
}

/* Blocks of 256 weights, and one row. A block's parts add up in registers. That is too long a turn for memory, so
 * each part prefetches for the next product in the round, whichever is being multiplied. */
INLINE void multiply_parts(NmType type, const Product *products, int count, int lead) {
    const int parts = parts_of(type), vectors = vectors_for(1), bytes = panel_bytes(type, parts);
    const int slice = bytes * vectors / PANEL_VECTORS / parts;
    for (int block = 0, blocks = products->panel.blocks, offset = 0; block < blocks; block += parts, offset += bytes) {
        int fetched = offset, turn = 0;
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors)
            FOR_ROLLED (const Product *p = products; p < products + count; p++) {
                Tile t = {type, 1, vectors, .at = {p->panel.data + offset, first * LANES, 0, NULL},
                          .ahead_lines = divide_up(slice, CACHE_LINE)};
                float *out = p->tile + first * LANES;
                Floats totals[MOST_VECTORS];
                FOR_UNROLLED (int v = 0; v < vectors; v++) totals[v] = load_floats(out + v * LANES);
                FOR_UNROLLED (int part = 0; part < parts; part++) {
                    t.at.part = part, t.ahead = ahead_of(type, &products[turn].panel, fetched, lead);
                    if (++turn == count) turn = 0, fetched += slice;
                    add_part(t, (const Int8Block *)p->operand + block + part, totals);
                }
                FOR_UNROLLED (int v = 0; v < vectors; v++) store_floats(out + v * LANES, totals[v]);
            }
    }
}

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int add_bands(NmType type, const Codes *unpacked, const Int8Block *in, int rows, int row, int height,
                     float *tile) {
    const int vectors = vectors_for(height);
    FOR_ROLLED (; row + height <= rows; row += height)
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors)
            add_block((Tile){type, height, vectors, true, .unpacked = unpacked + first}, in + row,
                      tile + row * NM_PANEL + first * LANES);
    return row;
}

INLINE void multiply_unpacked(NmType type, const Panel *panel, const Int8Block *in, int rows, float *tile) {
    const int bytes = panel_bytes(type, parts_of(type)) / parts_of(type);
    Codes unpacked[PANEL_VECTORS];
    Numbers numbers;
    for (int b = 0; b < panel->blocks; b++, in += rows) {
        prefetch(ahead_of(type, panel, (size_t)b * bytes, PREFETCH_BYTES), bytes);
        const Place at = place_of(type, panel, b, numbers);
        FOR_ROLLED (int v = 0; v < PANEL_VECTORS; v++) read_codes(type, further(at, v * LANES), &unpacked[v]);
        int row = add_bands(type, unpacked, in, rows, 0, INT8_ROWS, tile);
        add_bands(type, unpacked, in, rows, row, 1, tile);
    }
}

INLINE void multiply_quantised(NmType type, const Product *products, int count, int rows, int lead) {
    const Panel panel = products->panel;
    if (rows == 1 && parts_of(type) == 1) multiply_blocks(type, products, count, 1, lead);
    else if (rows == 2 && parts_of(type) == 1) multiply_blocks(type, products, 1, 2, lead);
    else if (rows == 1 && !is_coded(type)) multiply_parts(type, products, count, lead);
    else multiply_unpacked(type, &panel, products->operand, rows, products->tile);
}

#define MULTIPLY_FUNCTION(TYPE)                                                                                        \
    static __attribute__((noinline)) void multiply_##TYPE(const Product *products, int count, int rows, int lead) {    \
        multiply_quantised(TYPE, products, count, rows, lead);                                                         \
    }
EACH_QUANTISED_TYPE(MULTIPLY_FUNCTION)

static void add_products(const Product *products, int count, int rows, int lead) {
    switch (products->panel.type) {
#define MULTIPLY_CASE(TYPE)                                                                                            \
    case TYPE: multiply_##TYPE(products, count, rows, lead); break;
        EACH_QUANTISED_TYPE(MULTIPLY_CASE)
    default: __builtin_trap();
    }
}
