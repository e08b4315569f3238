/* Quantised weights times int8 activations.
 *
 * Each block of a panel is unpacked once and then meets every row, so the same loop streams weights
 * for one row and is bound by arithmetic for many. */
#pragma once
#include "prefetch.h"
#include "unpack.h"
#include <math.h>

static void prepare_int8(const float *in, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++, in += NM_BLOCK) {
        Int8Block *block = (Int8Block *)((uint8_t *)out + b * stride);
        Floats peak = {0}, halves[2] = {0};
        UNROLL for (int i = 0; i < NM_BLOCK; i += LANES)
            peak = greater(peak, (Floats)((Words)load_floats(in + i) & 0x7FFFFFFF));
        float scale = reduce_max(peak) * (1.0f / 127), inverse = scale > 1e-30f ? 1 / scale : 0;
        UNROLL for (int i = 0; i < NM_BLOCK; i += LANES) {
            Ints values = nearest(load_floats(in + i) * inverse);
            store_bytes(block->values + i, values);
            halves[2 * i / NM_BLOCK] += to_floats((Words)values);
        }
        float first = reduce_sum(halves[0]), second = reduce_sum(halves[1]);
        block->scale = scale, block->sum = scale * (first + second);
        block->half_sums[0] = scale * first, block->half_sums[1] = scale * second;
    }
}

/* Where partial sums have 16 bits, whole bytes overflow them, and go in as two nibbles. */
INLINE int digits_of(NmType type) {
    return PARTIAL_LIMIT && 2 * 127 * coding_of(type).largest_code > PARTIAL_LIMIT ? 2 : 1;
}

/* How many quads fit one partial sum. */
INLINE int run_of(NmType type) {
    int largest = digits_of(type) == 2 ? 15 : coding_of(type).largest_code;
    int fits = PARTIAL_LIMIT ? PARTIAL_LIMIT / (2 * 127 * largest) : QUADS;
    return smaller(QUADS / coding_of(type).groups, fits >= 8 ? 8 : fits >= 4 ? 4 : fits >= 2 ? 2 : 1);
}

typedef struct {
    Unpacked block;
    Words digits[2][QUADS];
} Weights;

INLINE void split_digits(NmType type, Weights *weights) {
    UNROLL for (int d = 0; d < digits_of(type); d++)
        UNROLL for (int q = 0; q < QUADS; q++) {
            Words quad = weights->block.quads[q];
            weights->digits[d][q] = digits_of(type) == 2 ? plane(quad, 4 * d, 4, 0) : quad;
        }
}

/* Adds the products of one run of quads to `dots`, a register tile. */
INLINE void dot_run(NmType type, const Weights *weights, int vectors, const Int8Block *in, int rows,
                    int first, int digit, Ints dots[][INT8_VECTORS]) {
    Ints partial[INT8_ROWS][INT8_VECTORS] = {0};
    UNROLL for (int q = first; q < first + run_of(type); q++)
        UNROLL for (int r = 0; r < rows; r++) {
            Words values = splat_word(((const Word *)in[r].values)[q]);
            UNROLL for (int v = 0; v < vectors; v++)
                partial[r][v] = dot_add(partial[r][v], weights[v].digits[digit][q], values);
        }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) dots[r][v] += dot_finish(partial[r][v], digit ? 16 : 1);
}

INLINE void add_block(NmType type, const Weights *weights, int vectors, const Int8Block *in, int rows,
                      float *tile) {
    const Coding coding = coding_of(type);
    const int quads = QUADS / coding.groups;
    UNROLL for (int g = 0; g < coding.groups; g++) {
        Ints dots[INT8_ROWS][INT8_VECTORS] = {0};
        UNROLL for (int digit = 0; digit < digits_of(type); digit++)
            UNROLL for (int q = 0; q < quads; q += run_of(type))
                dot_run(type, weights, vectors, in, rows, g * quads + q, digit, dots);
        UNROLL for (int r = 0; r < rows; r++) {
            float sum = coding.groups == 1 ? in[r].sum : in[r].half_sums[g];
            Floats scale = splat(in[r].scale), sums = splat(sum), shift = sums * (float)coding.offset;
            UNROLL for (int v = 0; v < vectors; v++) {
                Floats dot = to_floats((Words)dots[r][v]) * scale, total = load_floats(tile + r * NM_PANEL + v * LANES);
                if (coding.offset) dot -= shift;
                if (coding.has_minimum) total += sums * weights[v].block.minimum[g];
                store_floats(tile + r * NM_PANEL + v * LANES, total + dot * weights[v].block.scale[g]);
            }
        }
    }
}

INLINE void multiply_one_row(NmType type, const Panel *panel, const Int8Block *in, float *tile) {
    const int parts = parts_of(type), part_bytes = panel_bytes(type, parts) / parts;
    const size_t size = panel_bytes(type, panel->blocks);
    for (size_t offset = 0; offset < size; offset += parts * part_bytes, in += parts)
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const int share = parts * part_bytes / PANEL_VECTORS;
            const uint8_t *ahead = ahead_of(panel, size, offset + v * share);
            Floats total = load_floats(tile + v * LANES);
            UNROLL for (int part = 0; part < parts; part++) {
                prefetch(ahead + part * (share / parts), share / parts);
                Weights weights = {.block = unpack(type, (Place){panel->data + offset, v * LANES, part})};
                split_digits(type, &weights);
                add_block(type, &weights, 1, in + part, 1, (float *)&total);
            }
            store_floats(tile + v * LANES, total);
        }
}

INLINE void multiply_rows(NmType type, const Panel *panel, const Int8Block *in, int rows, float *tile) {
    const int part_bytes = panel_bytes(type, parts_of(type)) / parts_of(type);
    const int share = part_bytes * INT8_VECTORS / PANEL_VECTORS;
    const size_t size = panel_bytes(type, panel->blocks);
    for (int b = 0; b < panel->blocks; b++, in += rows)
        ROLLED for (int first = 0; first < PANEL_VECTORS; first += INT8_VECTORS) {
            prefetch(ahead_of(panel, size, (size_t)b * part_bytes + first / INT8_VECTORS * share), share);
            Weights weights[INT8_VECTORS];
            UNROLL for (int v = 0; v < INT8_VECTORS; v++) {
                weights[v].block = unpack(type, place_of(type, panel, b, (first + v) * LANES));
                split_digits(type, &weights[v]);
            }
            int r = 0;
            for (; r + INT8_ROWS <= rows; r += INT8_ROWS)
                add_block(type, weights, INT8_VECTORS, in + r, INT8_ROWS, tile + r * NM_PANEL + first * LANES);
            ROLLED for (; r < rows; r++)
                add_block(type, weights, INT8_VECTORS, in + r, 1, tile + r * NM_PANEL + first * LANES);
        }
}

#define MULTIPLY_FUNCTION(TYPE) \
    static __attribute__((noinline)) void multiply_##TYPE(Panel panel, const Int8Block *in, int rows, float *tile) { \
        rows == 1 ? multiply_one_row(TYPE, &panel, in, tile) : multiply_rows(TYPE, &panel, in, rows, tile); \
    }
EACH_QUANTISED_TYPE(MULTIPLY_FUNCTION)

static void multiply_int8(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (!accumulate) memset(tile, 0, rows * NM_PANEL * sizeof(float));
    switch (panel->type) {
#define MULTIPLY_CASE(TYPE) case TYPE: multiply_##TYPE(*panel, operand, rows, tile); break;
        EACH_QUANTISED_TYPE(MULTIPLY_CASE)
    default: __builtin_trap();
    }
}
