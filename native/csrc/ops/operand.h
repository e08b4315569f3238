/* A chunk of rows, prepared once in each format that its matrices need, and multiplied many times. */
#pragma once
#include "../kernels/prefetch.h"
#include "../pack.h"
#include "../runtime.h"

/* A chunk should stay in L2. Tiles take more rows, because their unpacking costs more. */
enum { VECTOR_CHUNK_ROWS = 64, MAX_CHUNK_ROWS = 256 };

typedef struct {
    int rows, blocks;
    unsigned formats; /* a bit for each */
    size_t offsets[FORMATS];
    bool is_attention;
} Operand;

enum { LEAST_INT16_ROWS = 12 }; /* With fewer, rounding the cache costs more than it saves. */

/* Float32 weights, which routers are, never go through BF16. */
INLINE Format format_for(const NmRuntime *runtime, NmType type, int rows) {
    if (rows >= runtime->crossover && type != NM_F32) return BFLOAT16;
    return is_float(type) ? FLOAT32 : INT8;
}

INLINE Format format_of(const NmRuntime *runtime, const Operand *operand, NmType type) {
    Format format = format_for(runtime, type, operand->rows);
    bool can_round = format == FLOAT32 && operand->is_attention && runtime->attends_in_int16;
    return can_round && operand->rows >= LEAST_INT16_ROWS ? INT16 : format;
}

INLINE int chunk_rows(const NmRuntime *runtime) {
    return runtime->crossover <= MAX_CHUNK_ROWS ? MAX_CHUNK_ROWS : VECTOR_CHUNK_ROWS;
}

/* Makes room for the format that `type` needs, in an allocation that is `*total` bytes so far. */
INLINE void operand_reserve(const NmRuntime *runtime, Operand *operand, NmType type, size_t *total) {
    Format format = format_of(runtime, operand, type);
    if (operand->formats >> format & 1) return;
    operand->formats |= 1u << format;
    operand->offsets[format] = reserve(total, block_bytes(format) * operand->rows * operand->blocks);
}

/* Fills `blocks` blocks of one row, from `first_block` on. */
INLINE void operand_fill(const NmRuntime *runtime, const Operand *operand, uint8_t *memory, int row, int first_block,
                         int blocks, const float *in) {
    for (Format format = 0; format < FORMATS; format++) {
        if (!(operand->formats >> format & 1)) continue;
        size_t stride = operand->rows * block_bytes(format);
        uint8_t *out = memory + operand->offsets[format] + first_block * stride + row * block_bytes(format);
        if (format == INT8) runtime->kernels->prepare_int8(in, blocks, out, stride);
        else if (format == INT16) runtime->kernels->prepare_int16(in, NM_BLOCK, blocks, out, stride);
        else if (format == BFLOAT16) runtime->tiles->prepare(in, blocks, out, stride);
        else
            for (int b = 0; b < blocks; b++) memcpy(out + b * stride, in + b * NM_BLOCK, block_bytes(FLOAT32));
    }
}

/* Fills one row of an operand in INT16 or BFLOAT16. Its blocks are that row of `blocks` tiles. */
INLINE void operand_fill_from_tiles(const NmRuntime *runtime, const Operand *operand, uint8_t *memory, int row,
                                    int blocks, const float *tiles) {
    const size_t tile = operand->rows * NM_PANEL;
    if (operand->formats >> INT16 & 1)
        runtime->kernels->prepare_int16(tiles + row * NM_PANEL, tile, blocks,
                                        (Int16Block *)(memory + operand->offsets[INT16]) + row,
                                        operand->rows * sizeof(Int16Block));
    else
        for (int b = 0; b < blocks; b++)
            operand_fill(runtime, operand, memory, row, b, 1, tiles + b * tile + row * NM_PANEL);
}

/* Without its first blocks. */
INLINE Operand operand_from(const Operand *operand, int first_block) {
    Operand rest = *operand;
    rest.blocks -= first_block;
    for (Format format = 0; format < FORMATS; format++)
        rest.offsets[format] += first_block * rest.rows * block_bytes(format);
    return rest;
}

/* To the tile of panel `index`, if there is a bias. */
INLINE void add_bias(const NmRuntime *runtime, const float *bias, int index, int rows, float *tile) {
    if (bias) runtime->kernels->add_to_rows(bias + index * NM_PANEL, rows, tile);
}

/* Only a packed panel can `accumulate`. */
INLINE void operand_multiply(const NmRuntime *runtime, const Operand *operand, const uint8_t *memory,
                             const Panel *panel, float *tile, bool accumulate) {
    Format format = format_of(runtime, operand, panel->type);
    Multiply *multiply = format == BFLOAT16 ? runtime->tiles->multiply
                         : format == INT16  ? runtime->kernels->multiply_int16
                         : format == INT8   ? runtime->kernels->multiply_int8
                                            : runtime->kernels->multiply_float;
    const uint8_t *in = memory + operand->offsets[format];
    if (panel->stride) pack_and_multiply(multiply, panel, in, operand->rows * block_bytes(format), operand->rows, tile);
    else multiply(panel, in, operand->rows, tile, accumulate);
}

INLINE void count_macs(NmCounter *counter, Format format, uint64_t macs) {
    *(format == BFLOAT16 ? &counter->tile_macs : &counter->vector_macs) += macs;
}

INLINE void count_product(const NmRuntime *runtime, NmCounter *counter, const NmMatrix *matrix, int rows) {
    count_macs(counter, format_for(runtime, matrix->type, rows), (uint64_t)rows * matrix->columns * matrix->depth);
}
