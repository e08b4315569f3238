/* How weights and activations lie in memory.
 *
 * In the kernels, a block is never a transformer's. It is NM_BLOCK consecutive inputs, which in most weight types are
 * one quantisation block. In the K and IQ types a quantisation block has 256 weights, and a block is a sub-block of it.
 *
 * A packed matrix is a row of panels, each NM_PANEL output columns wide. A panel keeps the file's own quantisation
 * blocks, bit for bit, with every field interleaved across its columns. For Q4_0, whose quantisation block is a 2-byte
 * scale d and four 4-byte words of codes:
 *
 *   file     column 0: d w0 w1 w2 w3 | d w0 ...        column 1: d w0 w1 w2 w3 | ...
 *   panel    d of 32 columns | w0 of 32 columns | w1 ... | w2 ... | w3 ... | next block's d ...
 *
 * So the field at byte `offset` of a quantisation block, `size` bytes wide, is at 32 * offset + size * column. One
 * vector load gives each 32-bit lane one column's word, which is what the int8 dot products take, and a panel is read
 * as one stream. A float counts as a quantisation block of one weight. Columns and depth are padded with zeros.
 */
#pragma once
#include "base.h"

/* A quantisation block is `head` small fields, then `words` 4-byte words, and then `tail` small fields. */
typedef struct {
    int weights;
    int small_bytes; /* Each small field has this size. */
    int head, words, tail;
} Layout;

INLINE Layout layout_of(NmType type) {
    switch (type) {
    case NM_F32: return (Layout){1, 2, 0, 1, 0};
    case NM_F16:
    case NM_BF16: return (Layout){1, 2, 1, 0, 0};
    case NM_IQ4_NL:
    case NM_Q4_0: return (Layout){32, 2, 1, 4, 0};
    case NM_FP4_H:
    case NM_Q4_1: return (Layout){32, 2, 2, 4, 0};
    case NM_Q2_H: return (Layout){32, 2, 1, 2, 0};
    case NM_Q5_0: return (Layout){32, 2, 1, 5, 0};
    case NM_Q5_1: return (Layout){32, 2, 2, 5, 0};
    case NM_Q8_0: return (Layout){32, 2, 1, 8, 0};
    case NM_Q2_K: return (Layout){256, 2, 0, 20, 2};
    case NM_Q3_K: return (Layout){256, 2, 0, 27, 1};
    case NM_Q4_K: return (Layout){256, 2, 2, 35, 0};
    case NM_Q5_K: return (Layout){256, 2, 2, 43, 0};
    case NM_Q6_K: return (Layout){256, 2, 0, 52, 1};
    case NM_IQ4_XS: return (Layout){256, 2, 2, 33, 0};
    case NM_IQ1_S: return (Layout){256, 2, 1, 12, 0};
    case NM_IQ1_M: return (Layout){256, 2, 0, 14, 0};
    case NM_IQ2_XXS: return (Layout){256, 2, 1, 16, 0};
    case NM_IQ2_XS: return (Layout){256, 2, 1, 18, 0};
    case NM_IQ2_S: return (Layout){256, 2, 1, 20, 0};
    case NM_IQ3_XXS: return (Layout){256, 2, 1, 24, 0};
    case NM_IQ3_S: return (Layout){256, 2, 1, 27, 0};
    case NM_MXFP4: return (Layout){32, 1, 1, 4, 0};
    }
    __builtin_trap();
}

INLINE bool is_float(NmType type) { return type == NM_F32 || type == NM_F16 || type == NM_BF16; }

/* Returns the bytes that one column takes for `depth` weights. */
INLINE size_t column_bytes(NmType type, int depth) {
    const Layout layout = layout_of(type);
    return (size_t)(depth / layout.weights) * (layout.small_bytes * (layout.head + layout.tail) + 4 * layout.words);
}

INLINE size_t panel_bytes(NmType type, int blocks) { return NM_PANEL * column_bytes(type, blocks * NM_BLOCK); }

/* The weights that a kernel multiplies by. With `pages`, block b is at data + pages[b] * page_bytes. */
typedef struct {
    const uint8_t *data;
    NmType type;
    int blocks;
    const int32_t *pages;
    size_t page_bytes;
    const uint8_t *next;  /* The caller reads this after the panel, so the kernel prefetches it. */
    const uint8_t *other; /* The caller reads these bytes soon too. Only tiles are fast enough to need them fetched. */
    size_t other_bytes;
    /* The next three describe a panel that is still in the file's layout, which pack.h takes. */
    size_t stride;
    int columns, depth;
    /* Pages are too short to prefetch themselves. Instead, during a float panel's block b,
     * `later_bytes` are fetched from later[b]. */
    const uint8_t *const *later;
    int later_bytes;
    bool is_rounded; /* The panel has keys as 16-bit integers in place of halves. multiply_int16.h has their form. */
} Panel;

INLINE int panel_count(const NmMatrix *matrix) { return divide_up(matrix->columns, NM_PANEL); }
INLINE int block_count(const NmMatrix *matrix) { return divide_up(matrix->depth, NM_BLOCK); }

INLINE Panel panel_at(const NmMatrix *matrix, int index) {
    size_t bytes =
        matrix->stride ? (size_t)(NM_PANEL * matrix->stride) : panel_bytes(matrix->type, block_count(matrix));
    const uint8_t *data = matrix->data + index * bytes;
    return (Panel){.data = data,
                   .type = matrix->type,
                   .blocks = block_count(matrix),
                   .next = data + bytes,
                   .stride = matrix->stride,
                   .columns = smaller(NM_PANEL, matrix->columns - index * NM_PANEL),
                   .depth = matrix->depth};
}

/* Returns up to `count` of a panel's blocks, from `first` on, which begins a quantisation block. */
INLINE Panel some_blocks_of(Panel panel, int first, int count) {
    const bool reaches_end = first + count >= panel.blocks;
    panel.data += panel.stride ? column_bytes(panel.type, first * NM_BLOCK) : panel_bytes(panel.type, first);
    panel.blocks = smaller(count, panel.blocks - first);
    panel.depth = smaller(count * NM_BLOCK, panel.depth - first * NM_BLOCK);
    if (!reaches_end && !panel.stride) panel.next = panel.data + panel_bytes(panel.type, count);
    return panel;
}

/* A run is up to 256 inputs, whose products add up in integers under one scale. A depth's last run may be shorter. */
enum { RUN_BLOCKS = 8, RUN_INPUTS = RUN_BLOCKS * NM_BLOCK };

/* Returns the length of the panel's run that begins at block `first`. */
INLINE int blocks_from(const Panel *panel, int first) { return smaller(RUN_BLOCKS, panel->blocks - first); }

/* Returns whether a quantised type's scales are folded into its codes, where a kernel takes runs. See fold.h. */
INLINE bool is_folded(NmType type) { return type != NM_Q8_0; }

/* An operand is a few rows of activations, cut into pieces, so that kernels read it in order:
 *
 *   piece 0: row 0, row 1, ... | piece 1: row 0, row 1, ...
 *
 * A piece is a run in the two formats of runs, and a block in the others.
 * The product of an operand and a panel is a tile: float[rows][NM_PANEL]. */
typedef enum {
    INT8_BLOCKS,
    INT8_HALVES,
    LONG_RUNS,
    SHORT_RUNS,
    FLOAT32,
    BFLOAT16,
    SPLIT_BFLOAT16,
    INT16,
    FORMATS
} Format;

/* INT8_HALVES has a scale for each half of a block. In INT8_BLOCKS the two are equal. */
typedef struct {
    int8_t values[NM_BLOCK];
    float scales[2];
    float sum; /* This and the sums of the two halves add up the rounded values, times their scale. */
    float half_sums[2];
} Int8Block;

typedef struct {
    float scale;
    int32_t correction; /* A sum starts from this where the weights' bytes are unsigned, and so too large by 128. */
} RowScale;

/* LONG_RUNS has one scale, and SHORT_RUNS has one for each block. Zeros make the number of blocks even. */
typedef struct {
    int8_t values[RUN_INPUTS];
    RowScale scales[RUN_BLOCKS];
} Int8Run;

typedef struct {
    uint32_t __attribute__((may_alias)) pairs[NM_BLOCK / 2];
    float scale;
} Int16Block;

INLINE bool is_bf16(Format format) { return format == BFLOAT16 || format == SPLIT_BFLOAT16; }

INLINE int piece_blocks(Format format) { return format == LONG_RUNS || format == SHORT_RUNS ? RUN_BLOCKS : 1; }
INLINE int piece_count(Format format, int blocks) { return divide_up(blocks, piece_blocks(format)); }

INLINE size_t piece_bytes(Format format) {
    switch (format) {
    case INT8_BLOCKS:
    case INT8_HALVES: return sizeof(Int8Block);
    case SPLIT_BFLOAT16: /* A piece is a block of BF16, and then a block of what their rounding left over. */
    case FLOAT32: return NM_BLOCK * sizeof(float);
    case BFLOAT16: return NM_BLOCK * sizeof(uint16_t);
    case INT16: return sizeof(Int16Block);
    default: return sizeof(Int8Run);
    }
}
