/* The table that each instruction set fills. All the code that calls through it is compiled once. */
#pragma once
#include "kernels/chunk.h"
#include "kernels/layout.h"

/* Turns `blocks` blocks of one row, `in_stride` floats apart, into an operand's pieces, `stride` bytes apart. */
typedef void Prepare(const float *in, size_t in_stride, int blocks, void *out, size_t stride);

/* Sets the tile to operand x panel, or with `accumulate` adds that to the tile. */
typedef void Multiply(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate);

/* Copies `bytes`, a multiple of four, from each of some rows. The strides are in bytes. */
typedef void CopyRows(const void *in, size_t in_stride, int rows, size_t bytes, void *out, size_t out_stride);

typedef struct {
    Panel panel;
    const void *operand;
    float *tile;
} Product;

/* A block of a panel's weights as bytes. Quad q has, in each column's word, that column's weights 4q to 4q + 3. */
enum { QUADS = NM_BLOCK / 4 };
typedef uint32_t Quads[QUADS][NM_PANEL];

/* The scales of one run of a panel. A weight is its byte times a unit. A folded type has only the first row of units,
 * and Q8_0 has a row for each block. Only fold.h uses the foldings. */
typedef struct {
    _Alignas(CACHE_LINE) float units[RUN_BLOCKS][NM_PANEL];
    struct {
        uint32_t flips[NM_PANEL], factors[NM_PANEL], addends[NM_PANEL];
    } foldings[2 * RUN_BLOCKS];
} RunScales;

/* Decodes one type's runs: first the units of the run at block `first`, and then each block, as unsigned bytes. */
typedef struct {
    void (*find_units)(const Panel *panel, int first, RunScales *run);
    void (*fold_block)(const Panel *panel, int block, const RunScales *run, Quads *out);
    /* Tiles take smaller steps: this folds one vector of columns, to signed bytes. */
    void (*fold_signed)(const Panel *panel, int block, int column, const RunScales *run, Quads *out);
} Folder;

/* The running state of one row's softmax. */
typedef struct {
    float maximum, sum;
} Softmax;

/* One of the tokens that are pooled. Either all have both kinds of logits, or none has any. */
typedef struct {
    const float *values, *logits, *place_logits;
} PooledToken;

typedef struct {
    /* Both are NULL for a format that the instruction set does not use. INT16 takes F16 panels that have `later`. */
    Prepare *prepare[FORMATS];
    Multiply *multiply[FORMATS];
    /* This goes with INT16. It writes `blocks` blocks of one key as a column of a panel that `is_rounded`. */
    void (*round_key)(const float *key, int blocks, int column, uint8_t *panel);
    const Folder *folders; /* There is one for each type, or none if the instruction set takes INT8_BLOCKS. */
    NmReading reading;     /* This holds until something better has been timed. */
    /* Computes up to NM_MAX_STREAMS products of one row each. Their panels have one depth and one type, which has no
     * codebook. Each panel is prefetched `lead` bytes beyond what is needed next. */
    void (*multiply_together)(const Product *products, int count, int lead);
    void (*decode_column)(const Panel *panel, int column, float scale, float *out);
    void (*norm)(const float *in, const float *weight, int size, float epsilon, float *out);
    void (*rotate)(float *head, const float *angles, int size, bool adjacent);
    float (*maximum)(const float *in, int count);
    /* Returns the sum of exp(scale * in - shift). */
    float (*sum_exp)(const float *in, int count, float scale, float shift);
    /* With p = exp(scale * value - shift), replaces each value by p * factor. Returns the entropy of the p. */
    float (*to_probabilities)(float *values, int count, float scale, float shift, float factor);

    /* These take a multiple of NM_BLOCK values. */
    void (*activate)(float *gate, const float *up, int count, const NmActivation *activation);
    void (*gelu)(float *values, int count);
    void (*soft_cap)(float *values, int count, float limit);
    void (*gate)(const float *in, bool is_silu, int count, float *out);
    /* Computes the SiLU of the sum of each input times its row of the filter. Those rows are `stride` apart. */
    void (*convolve)(const float *const *inputs, const float *filter, int taps, int stride, const float *bias,
                     int count, float *out);
    float (*dot)(const float *first, const float *second, int count);
    /* Adds each value, times the sigmoid of its gate, to `out`. */
    void (*add_gated)(const float *in, const float *gates, int count, float *out);
    /* Replaces stream j by the sum over i of mixing[i][j] times stream i. */
    void (*mix_streams)(float *values, int streams, int size, const float *mixing);
    void (*pool)(const PooledToken *tokens, int count, int size, float *out);
    void (*add_scaled)(const float *in, float scale, int count, float *out);
    void (*to_halves)(const float *in, int count, uint16_t *out);

    /* Decodes quantisation blocks of Q8_0 or Q4_0, as a file has them. */
    void (*blocks_to_halves)(NmType type, const uint8_t *in, int blocks, uint16_t *out);

    /* A chunk goes through these in turn: the first for each token if channels have decays, and the second once. Then
     * the third is for each value head, and the last is for each of that head's strips. */
    void (*add_channel_decays)(const float *alphas, const float *offsets, float rate, float lowest, int token,
                               KeyChunk *chunk);
    void (*open_chunk)(KeyChunk *chunk);
    void (*weigh_chunk)(const KeyChunk *chunk, ValueChunk *head);
    void (*run_strip)(const KeyChunk *chunk, const ValueChunk *head, const Strip *strip);

    /* Sums a tile's rows where they are positive, each times its weight if there are weights. */
    void (*sum_positives)(const float *tile, int rows, const float *weights, float *out);

    CopyRows *copy_rows;
    void (*add_to_rows)(const float *addend, int rows, float *tile);

    /* Adds row r of a tile, times weights[r], to row targets[r] of another tile. */
    void (*scatter)(const float *tile, int rows, const int32_t *targets, const float *weights, float *out);

    /* Does one step of an online softmax. Replaces the scores, a tile for each page, by exp(score - maximum). Writes
     * the factors by which the rows' earlier terms shrink to `shrinks`, which has room for a multiple of NM_BLOCK. */
    void (*softmax)(float *scores, int rows, int pages, Softmax *states, float *shrinks);

    /* These two measure the machine. The second returns how many multiply-adds it did. */
    void (*read_streams)(const uint8_t *data, size_t bytes, int streams);
    uint64_t (*repeat_dots)(int rounds);
} Kernels;

/* A matrix unit beside the vector unit. Its kernels read an operand's rows in whole tiles. */
enum { TILE_ROWS = 16, TILE_SPAN_PAGES = 8 };

/* The tokens [begin, end) of a span that a row attends to. They may reach beyond the span. */
typedef struct {
    int begin, end;
} SeenTokens;

/* One step of attention's online softmax, over some pages of one KV head that are in pairs of BF16.
 * Its scores and maxima are powers of 2, and not of e, which saves a multiplication for each score. */
typedef struct {
    const uint8_t *pages[TILE_SPAN_PAGES];  /* Each has its blocks of keys, and then its blocks of values. */
    const uint8_t *coming[TILE_SPAN_PAGES]; /* These are fetched meanwhile. */
    int page_count, key_blocks, value_blocks;
    int rows;
    const uint8_t *queries; /* This is an operand of BFLOAT16. */
    const SeenTokens *seen;
    Softmax *states;
    float *sums; /* This is [value blocks][rows][NM_PANEL]. */
} PairedSpan;

typedef struct {
    Prepare *prepare[FORMATS];   /* Only the two formats of BF16 are prepared here. */
    Multiply *multiply[FORMATS]; /* Those take F16, BF16 and Q8_0 panels. LONG_RUNS is here too. */
    Multiply *multiply_row;      /* This takes one row of BFLOAT16, and a panel of BF16 or Q8_0. It uses no tile. */
    /* Writes a block of one token's value into a page's square, in which tokens t and t + 16 make a pair. */
    void (*store_value)(const float *value, int token, uint8_t *square);
    NmReading reading; /* This takes the place of the vector kernels' default. */
    void (*attend)(const PairedSpan *span);
    CopyRows *stream_rows; /* This writes whole cache lines straight to memory. */
    uint64_t (*repeat_dots)(int rounds);
} TileKernels;
