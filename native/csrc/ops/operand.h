/* A chunk of rows, prepared once in each format that its matrices need, and multiplied many times.
 *
 * The format follows from the instruction set and the weights' type, and never from the number of rows. So a row's
 * result does not depend on the other rows of its step. */
#pragma once
#include "kernels/pack.h"
#include "kernels/prefetch.h"
#include "runtime/runtime.h"

/* A chunk should stay in L2. The faster the products, the more rows it takes to repay the unpacking. */
enum { BLOCK_CHUNK_ROWS = 64, RUN_CHUNK_ROWS = 128, TILE_CHUNK_ROWS = 256 };

typedef struct {
    int rows, blocks;
    unsigned formats; /* Each format that the operand has sets a bit. */
    size_t offsets[FORMATS];
} Operand;

INLINE bool takes_runs(const NmRuntime *runtime) { return runtime->kernels->folders; }

/* Float32 weights, which routers are, never go through BF16. */
INLINE Format format_for(const NmRuntime *runtime, NmType type) {
    if (runtime->tiles && (type == NM_BF16 || type == NM_Q8_0)) return BFLOAT16;
    if (runtime->tiles && type == NM_F16) return SPLIT_BFLOAT16;
    if (is_float(type)) return FLOAT32;
    if (!takes_runs(runtime)) return type == NM_Q8_0 ? INT8_HALVES : INT8_BLOCKS;
    return is_folded(type) ? LONG_RUNS : SHORT_RUNS;
}

/* Returns the format for the halves of a cache. Only precise products on tiles keep all their bits. */
INLINE Format format_for_halves(const NmRuntime *runtime, bool is_precise) {
    return runtime->tiles && !is_precise ? BFLOAT16 : format_for(runtime, NM_F16);
}

INLINE bool is_on_tiles(const NmRuntime *runtime, NmType type, int rows) {
    const Format format = format_for(runtime, type);
    if (is_bf16(format)) return rows > 1 || type == NM_F16;
    return format == LONG_RUNS && runtime->tiles && rows >= runtime->tile_rows[type];
}

INLINE int chunk_rows(const NmRuntime *runtime) {
    if (runtime->tiles) return TILE_CHUNK_ROWS;
    return takes_runs(runtime) ? RUN_CHUNK_ROWS : BLOCK_CHUNK_ROWS;
}

INLINE bool has_format(const Operand *operand, Format format) { return operand->formats >> format & 1; }

/* Makes room for a format, in an allocation that is `*total` bytes so far. Tiles read beyond the last row. */
INLINE void operand_reserve(const NmRuntime *runtime, Operand *operand, Format format, size_t *total) {
    if (has_format(operand, format)) return;
    const int pieces = operand->rows * piece_count(format, operand->blocks) + (runtime->tiles ? TILE_ROWS : 0);
    operand->formats |= 1u << format;
    operand->offsets[format] = reserve(total, pieces * piece_bytes(format));
}

/* Fills `blocks` blocks of one row, from `first_block` on, which begins a piece. Blocks of `in` are `in_stride` floats
 * apart. */
INLINE void operand_fill(const NmRuntime *runtime, const Operand *operand, uint8_t *memory, int row, int first_block,
                         int blocks, const float *in, size_t in_stride) {
    FOR_UNROLLED (Format format = 0; format < FORMATS; format++) {
        if (!has_format(operand, format)) continue;
        const size_t piece = piece_count(format, first_block) * operand->rows + row;
        uint8_t *out = memory + operand->offsets[format] + piece * piece_bytes(format);
        Prepare *prepare = is_bf16(format) ? runtime->tiles->prepare[format] : runtime->kernels->prepare[format];
        prepare(in, in_stride, blocks, out, operand->rows * piece_bytes(format));
    }
}

/* Fills the same blocks of all rows, from `blocks` tiles that lie one after the other. */
INLINE void operand_fill_from_tiles(const NmRuntime *runtime, const Operand *operand, uint8_t *memory, int first_block,
                                    int blocks, const float *tiles) {
    for (int row = 0; row < operand->rows; row++)
        operand_fill(runtime, operand, memory, row, first_block, blocks, tiles + row * NM_PANEL,
                     operand->rows * NM_PANEL);
}

/* Adds the bias, if there is any, to the tile of panel `index`. */
INLINE void add_bias(const NmRuntime *runtime, const float *bias, int index, int rows, float *tile) {
    if (bias) runtime->kernels->add_to_rows(bias + index * NM_PANEL, rows, tile);
}

/* Writes a tile to `columns` columns of an output, from `corner` on.
 *
 * A CPU with tiles takes several times as long to fetch a line that it will overwrite as to send it to memory. So a
 * long step's output, which L2 could not hold anyway, goes around the caches. */
INLINE void store_tile(const NmRuntime *runtime, const float *tile, int rows, int columns, const NmRows *out,
                       float *corner) {
    enum { LEAST_STREAMED_ROWS = 256 };
    const size_t bytes = columns * sizeof(float);
    const size_t stride = out->stride * sizeof(float);
    const bool has_whole_lines = ((uintptr_t)corner | bytes | stride) % CACHE_LINE == 0;
    const bool is_streamed = runtime->tiles && has_whole_lines && *out->count >= LEAST_STREAMED_ROWS;
    CopyRows *copy = is_streamed ? runtime->tiles->stream_rows : runtime->kernels->copy_rows;
    copy(tile, NM_PANEL * sizeof(float), rows, bytes, corner, stride);
}

INLINE Multiply *multiply_for(const NmRuntime *runtime, Format format, NmType type, int rows) {
    if (is_on_tiles(runtime, type, rows)) return runtime->tiles->multiply[format];
    return format == BFLOAT16 ? runtime->tiles->multiply_row : runtime->kernels->multiply[format];
}

INLINE void operand_multiply(const NmRuntime *runtime, const Operand *operand, const uint8_t *memory,
                             const Panel *panel, float *tile) {
    const Format format = format_for(runtime, panel->type);
    Multiply *multiply = multiply_for(runtime, format, panel->type, operand->rows);
    const uint8_t *in = memory + operand->offsets[format];
    if (panel->stride) pack_and_multiply(multiply, panel, in, format, operand->rows, tile);
    else multiply(panel, in, operand->rows, tile, false);
}

INLINE void count_macs(const NmRuntime *runtime, NmCounter *counter, NmType type, int rows, uint64_t macs) {
    if (is_on_tiles(runtime, type, rows)) counter->tile_macs += macs;
    else counter->vector_macs += macs;
}

INLINE void count_product(const NmRuntime *runtime, NmCounter *counter, const NmMatrix *matrix, int rows) {
    count_macs(runtime, counter, matrix->type, rows, (uint64_t)rows * matrix->columns * matrix->depth);
}
