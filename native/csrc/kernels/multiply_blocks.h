/* Quantised weights times int8 activations that have a scale for each block.
 *
 * Where the rows fit one register tile, the weights go from the panel straight into the dot
 * products. For more rows, each block is unpacked once into L1, and then meets them all.
 * Every path adds a block by the same formula, so a row's result does not depend on the other rows of its step. */
#pragma once
#include "kernels/kernels.h"
#include "kernels/prefetch.h"
#include "kernels/unpack.h"
#include <math.h>

/* Where partial sums have 16 bits, two neighbours of one sign add up to this at most. Then a pair of products with
 * whole bytes cannot overflow, and twice as many pairs of smaller codes fit one partial sum. */
enum { PAIR_RANGE = 128 };

/* Returns the magnitudes that must fit the range of a byte. */
INLINE Floats reach_of(Floats values) {
    return PARTIAL_LIMIT ? greater(magnitude(values), magnitude(values + swap_neighbours(values))) : magnitude(values);
}

enum { HALF_BLOCK = NM_BLOCK / 2 };

INLINE void find_scales(bool has_one_scale, const float *in, Int8Block *block) {
    Floats reaches[2] = {0};
    FOR_UNROLLED (int i = 0; i < NM_BLOCK; i += LANES)
        reaches[i / HALF_BLOCK] = greater(reaches[i / HALF_BLOCK], reach_of(load_floats(in + i)));
    FOR_UNROLLED (int half = 0; half < 2; half++)
        block->scales[half] =
            reduce_max(has_one_scale ? greater(reaches[0], reaches[1]) : reaches[half]) * (1.0f / 127);
}

INLINE void round_block(bool has_one_scale, const float *in, Int8Block *block) {
    const float scales[2] = {block->scales[0], block->scales[has_one_scale ? 0 : 1]};
    float half_sums[2];
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        const float inverse = scales[half] > 1e-30f ? 1 / scales[half] : 0;
        Ints totals = {0};
        FOR_UNROLLED (int i = half * HALF_BLOCK; i < (half + 1) * HALF_BLOCK; i += LANES) {
            const Ints values = nearest(load_floats(in + i) * inverse);
            store_bytes(block->values + i, values);
            totals += values;
        }
        half_sums[half] = scales[half] * reduce_sum(to_floats((Words)totals));
    }
    memcpy(block->half_sums, half_sums, sizeof half_sums);
    block->sum = half_sums[0] + half_sums[1];
}

/* Each block is a long chain of latencies. In two passes the chains are shorter, and more of them overlap. */
INLINE void prepare_int8(bool has_one_scale, const float *in, size_t in_stride, int blocks, uint8_t *out,
                         size_t stride) {
    for (int block = 0; block < blocks; block++)
        find_scales(has_one_scale, in + block * in_stride, (Int8Block *)(out + block * stride));
    for (int block = 0; block < blocks; block++)
        round_block(has_one_scale, in + block * in_stride, (Int8Block *)(out + block * stride));
}

static void prepare_blocks(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare_int8(true, in, in_stride, blocks, out, stride);
}

static void prepare_halves(const float *in, size_t in_stride, int blocks, void *out, size_t stride) {
    prepare_int8(false, in, in_stride, blocks, out, stride);
}

/* Returns how many groups of a block are scaled apart. Bounding the pairs makes the activations a little coarser, which
 * only Q8_0 is precise enough to show. A scale for each half wins that back. */
INLINE int groups_of(NmType type) { return type == NM_Q8_0 && PARTIAL_LIMIT > 0 ? 2 : coding_of(type).groups; }

/* Returns the largest of 1, 2, 4 and 8 that is at most `count`, or 1 if none is. */
INLINE int power_of_two_within(int count) {
    if (count >= 8) return 8;
    if (count >= 4) return 4;
    return count >= 2 ? 2 : 1;
}

/* Returns how many quads fit one partial sum. */
INLINE int chain_of(NmType type) {
    int fits = PARTIAL_LIMIT ? PARTIAL_LIMIT / (PAIR_RANGE * coding_of(type).largest_code) : QUADS;
    return smaller(QUADS / groups_of(type), power_of_two_within(fits));
}

/* A few rows by `vectors` vectors of columns, whose sums fit the registers. The weights are `unpacked` or else `at`. */
typedef struct {
    NmType type;
    int rows, vectors;
    bool is_unpacked;
    const Codes *unpacked;
    Place at;
    const uint8_t *ahead; /* A little of this is prefetched with each quad. */
    int ahead_lines;
} RegisterTile;

enum { MOST_VECTORS = 4 };
typedef Ints Sums[INT8_ROWS][MOST_VECTORS];

/* Adds the products of one chain of quads to `dots`. */
INLINE void dot_chain(RegisterTile work, const Int8Block *in, int first, Sums dots) {
    Sums partial = {0};
    FOR_UNROLLED (int q = first; q < first + chain_of(work.type); q++) {
        int line = work.ahead_lines * q / QUADS;
        prefetch_stream(work.ahead + line * CACHE_LINE, (work.ahead_lines * (q + 1) / QUADS - line) * CACHE_LINE);
        Words codes[MOST_VECTORS];
        FOR_UNROLLED (int v = 0; v < work.vectors; v++) {
            codes[v] =
                work.is_unpacked ? work.unpacked[v].quads[q] : quad_of(work.type, further(work.at, v * LANES), q, 0);
            codes[v] = (Words)pinned((Ints)codes[v]);
        }
        FOR_UNROLLED (int r = 0; r < work.rows; r++) {
            Words values = splat_word(((const Word *)in[r].values)[q]);
            FOR_UNROLLED (int v = 0; v < work.vectors; v++) {
                partial[r][v] = pinned(dot_add(partial[r][v], codes[v], values));
                if (q + 1 == first + chain_of(work.type)) dots[r][v] = pinned(dots[r][v] + dot_finish(partial[r][v]));
            }
        }
        forget_memory();
    }
}

INLINE void dot_group(RegisterTile work, const Int8Block *in, int group, Sums dots) {
    const int quads = QUADS / groups_of(work.type);
    FOR_UNROLLED (int q = 0; q < quads; q += chain_of(work.type)) dot_chain(work, in, group * quads + q, dots);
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

INLINE void add_block(RegisterTile work, const Int8Block *in, float *tile) {
    FOR_UNROLLED (int g = 0; g < groups_of(work.type); g++) {
        Sums dots = {0};
        Scales scales[MOST_VECTORS];
        dot_group(work, in, g, dots);
        FOR_UNROLLED (int v = 0; v < work.vectors; v++)
            scales[v] =
                work.is_unpacked ? work.unpacked[v].scales[g] : scales_of(work.type, further(work.at, v * LANES), g);
        FOR_UNROLLED (int r = 0; r < work.rows; r++) {
            Floats scale = splat(in[r].scales[g]);
            Floats sum = sum_of(work.type, in + r, g);
            FOR_UNROLLED (int v = 0; v < work.vectors; v++) {
                float *out = tile + r * NM_PANEL + v * LANES;
                store_floats(out, add_group(work.type, load_floats(out), dots[r][v], scale, sum, scales[v]));
            }
        }
    }
}

/* The scales of each group of a 256-weight quantisation block, for one vector of columns. */
typedef Scales SubBlockScales[RUN_BLOCKS][2];

/* Reading all the sub-blocks at once lets them share the fields' loads and most of their shifts. */
INLINE void read_sub_block_scales(NmType type, Place at, Scales (*restrict out)[2]) {
    FOR_UNROLLED (at.sub_block = 0; at.sub_block < sub_blocks_of(type); at.sub_block++)
        FOR_UNROLLED (int g = 0; g < groups_of(type); g++) {
            const Scales scales = scales_of(type, at, g);
            out[at.sub_block][g].scale = scales.scale;
            if (coding_of(type).has_minimum) out[at.sub_block][g].minimum = scales.minimum;
        }
}

/* Does what add_block does for one row, whose totals are registers. */
INLINE void add_sub_block(RegisterTile work, const Int8Block *in, SubBlockScales *scales, Floats *totals) {
    FOR_UNROLLED (int g = 0; g < groups_of(work.type); g++) {
        Sums dots = {0};
        dot_group(work, in, g, dots);
        Floats scale = splat(in->scales[g]);
        Floats sum = sum_of(work.type, in, g);
        FOR_UNROLLED (int v = 0; v < work.vectors; v++)
            totals[v] = add_group(work.type, totals[v], dots[0][v], scale, sum, scales[v][work.at.sub_block][g]);
    }
}

/* Returns the most vectors that leave each partial sum a register. */
INLINE int vectors_for(int rows) {
    const int fit = INT8_ROWS * INT8_VECTORS / rows;
    return smaller(PANEL_VECTORS, smaller(MOST_VECTORS, power_of_two_within(fit)));
}

/* Multiplies one row by a type whose quantisation blocks have 32 weights. The products take turns. */
INLINE void multiply_blocks(NmType type, const Product *products, int count, int lead) {
    const int vectors = vectors_for(1);
    const int bytes = panel_bytes(type, 1);
    const int slice = bytes * vectors / PANEL_VECTORS;
    const int blocks = products->panel.blocks;
    int offset = 0;
    for (int block = 0; block < blocks; block++) {
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors)
            FOR_ROLLED (const Product *product = products; product < products + count; product++) {
                RegisterTile work = {.type = type,
                                     .rows = 1,
                                     .vectors = vectors,
                                     .at = {product->panel.data + offset, first * LANES, 0, NULL},
                                     .ahead = ahead_of(type, &product->panel, offset + first / vectors * slice, lead),
                                     .ahead_lines = divide_up(slice, CACHE_LINE)};
                add_block(work, (const Int8Block *)product->operand + block, product->tile + first * LANES);
            }
        offset += bytes;
    }
}

/* Multiplies one row by a type whose quantisation blocks have 256 weights. The sub-blocks add up in registers. That is
 * too long a turn for memory, so each sub-block prefetches for the next product in the round, whichever product is
 * being multiplied. */
INLINE void multiply_sub_blocks(NmType type, const Product *products, int count, int lead) {
    const int sub_blocks = sub_blocks_of(type);
    const int vectors = vectors_for(1);
    const int bytes = panel_bytes(type, sub_blocks);
    const int slice = bytes * vectors / PANEL_VECTORS / sub_blocks;
    const int blocks = products->panel.blocks;
    int offset = 0;
    for (int block = 0; block < blocks; block += sub_blocks) {
        int fetched = offset;
        int turn = 0;
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors)
            FOR_ROLLED (const Product *product = products; product < products + count; product++) {
                RegisterTile work = {.type = type,
                                     .rows = 1,
                                     .vectors = vectors,
                                     .at = {product->panel.data + offset, first * LANES, 0, NULL},
                                     .ahead_lines = divide_up(slice, CACHE_LINE)};
                float *out = product->tile + first * LANES;
                SubBlockScales scales[MOST_VECTORS];
                FOR_ROLLED (int v = 0; v < vectors; v++)
                    read_sub_block_scales(type, further(work.at, v * LANES), scales[v]);
                Floats totals[MOST_VECTORS];
                FOR_UNROLLED (int v = 0; v < vectors; v++) totals[v] = load_floats(out + v * LANES);
                FOR_UNROLLED (int sub_block = 0; sub_block < sub_blocks; sub_block++) {
                    work.at.sub_block = sub_block;
                    work.ahead = ahead_of(type, &products[turn].panel, fetched, lead);
                    turn++;
                    if (turn == count) {
                        turn = 0;
                        fetched += slice;
                    }
                    add_sub_block(work, (const Int8Block *)product->operand + block + sub_block, scales, totals);
                }
                FOR_UNROLLED (int v = 0; v < vectors; v++) store_floats(out + v * LANES, totals[v]);
            }
        offset += bytes;
    }
}

/* Multiplies rows that are few enough for one register tile. */
INLINE void multiply_one_band(NmType type, const Panel *panel, const Int8Block *in, int rows, float *tile) {
    const int vectors = vectors_for(rows);
    const int bytes = panel_bytes(type, sub_blocks_of(type)) / sub_blocks_of(type);
    const int slice = bytes * vectors / PANEL_VECTORS;
    for (int block = 0; block < panel->blocks; block++) {
        const Place at = place_of(type, panel, block, NULL);
        const uint8_t *ahead = ahead_of(type, panel, (size_t)block * bytes, PREFETCH_BYTES);
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors) {
            const RegisterTile work = {.type = type,
                                       .rows = rows,
                                       .vectors = vectors,
                                       .at = further(at, first * LANES),
                                       .ahead = ahead + first / vectors * slice,
                                       .ahead_lines = divide_up(slice, CACHE_LINE)};
            add_block(work, in + block * rows, tile + first * LANES);
        }
    }
}

/* Takes rows `height` at a time from `row` on. Returns the next row. */
INLINE int add_bands(NmType type, const Codes *unpacked, const Int8Block *in, int rows, int row, int height,
                     float *tile) {
    const int vectors = vectors_for(height);
    FOR_ROLLED (; row + height <= rows; row += height)
        FOR_ROLLED (int first = 0; first < PANEL_VECTORS; first += vectors) {
            const RegisterTile work = {
                .type = type, .rows = height, .vectors = vectors, .is_unpacked = true, .unpacked = unpacked + first};
            add_block(work, in + row, tile + row * NM_PANEL + first * LANES);
        }
    return row;
}

INLINE void multiply_unpacked(NmType type, const Panel *panel, const Int8Block *in, int rows, float *tile) {
    const int bytes = panel_bytes(type, sub_blocks_of(type)) / sub_blocks_of(type);
    Codes unpacked[PANEL_VECTORS];
    Numbers numbers;
    for (int block = 0; block < panel->blocks; block++) {
        prefetch(ahead_of(type, panel, (size_t)block * bytes, PREFETCH_BYTES), bytes);
        const Place at = place_of(type, panel, block, numbers);
        FOR_ROLLED (int v = 0; v < PANEL_VECTORS; v++) read_codes(type, further(at, v * LANES), &unpacked[v]);
        int row = add_bands(type, unpacked, in, rows, 0, INT8_ROWS, tile);
        add_bands(type, unpacked, in, rows, row, 1, tile);
        in += rows;
    }
}

INLINE void multiply_row(NmType type, const Product *products, int count, int lead) {
    if (sub_blocks_of(type) == 1) multiply_blocks(type, products, count, lead);
    else multiply_sub_blocks(type, products, count, lead);
}

INLINE void multiply_few_rows(NmType type, Product product, int rows) {
    FOR_UNROLLED (int height = 2; height <= INT8_ROWS; height++)
        if (rows == height) multiply_one_band(type, &product.panel, product.operand, height, product.tile);
}

/* Each of the three ways is a function of its own. In one large function, the compiler spills more registers. */
#define FEW_ROWS_FUNCTIONS(TYPE)                                                                                       \
    static void multiply_row_##TYPE(const Product *products, int count, int lead) {                                    \
        multiply_row(TYPE, products, count, lead);                                                                     \
    }                                                                                                                  \
    static void multiply_few_##TYPE(const Product *product, int rows) { multiply_few_rows(TYPE, *product, rows); }
#define MANY_ROWS_FUNCTION(TYPE)                                                                                       \
    static void multiply_many_##TYPE(const Product *product, int rows) {                                               \
        const Panel panel = product->panel;                                                                            \
        multiply_unpacked(TYPE, &panel, product->operand, rows, product->tile);                                        \
    }
EACH_PLAIN_TYPE(FEW_ROWS_FUNCTIONS)
EACH_QUANTISED_TYPE(MANY_ROWS_FUNCTION)

#define ROW_ENTRY(TYPE) [TYPE] = multiply_row_##TYPE,
#define FEW_ENTRY(TYPE) [TYPE] = multiply_few_##TYPE,
#define MANY_ENTRY(TYPE) [TYPE] = multiply_many_##TYPE,
static void (*const for_one_row[NM_TYPES])(const Product *, int count, int lead) = {EACH_PLAIN_TYPE(ROW_ENTRY)};
static void (*const for_few_rows[NM_TYPES])(const Product *, int rows) = {EACH_PLAIN_TYPE(FEW_ENTRY)};
static void (*const for_many_rows[NM_TYPES])(const Product *, int rows) = {EACH_QUANTISED_TYPE(MANY_ENTRY)};

/* A type with a codebook is always unpacked, because its look-ups take most of the time either way. */
static void add_products(const Product *products, int count, int rows, int lead) {
    const NmType type = products->panel.type;
    if (is_coded(type) || rows > INT8_ROWS) for_many_rows[type](products, rows);
    else if (rows > 1) for_few_rows[type](products, rows);
    else for_one_row[type](products, count, lead);
}
