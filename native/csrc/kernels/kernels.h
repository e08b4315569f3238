/* The table that each instruction set fills. Everything above it is compiled once. */
#pragma once
#include "../layout.h"

/* Turns `blocks` blocks of one row, `in_stride` floats apart, into an operand's pieces, `stride` bytes apart. */
typedef void Prepare(const float *in, size_t in_stride, int blocks, void *out, size_t stride);

/* tile = operand x panel, or tile += that with `accumulate`. */
typedef void Multiply(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate);

typedef struct {
    Panel panel;
    const void *operand;
    float *tile;
} Product;

/* A block of a panel's weights as bytes. Quad q has, in each column's word, that column's weights 4q to 4q + 3. */
enum { QUADS = NM_BLOCK / 4 };
typedef uint32_t Quads[QUADS][NM_PANEL];

/* The scales of one run of a panel. A weight is its byte times a unit. A folded type has only the first row of units,
 * and the other type has a row for each block. The other fields are the folder's own. */
typedef struct {
    _Alignas(CACHE_LINE) float units[RUN_BLOCKS][NM_PANEL];
    float inverses[NM_PANEL];
    float scales[2 * RUN_BLOCKS][NM_PANEL], minimums[2 * RUN_BLOCKS][NM_PANEL];
} RunScales;

/* Decodes one type's runs: first the units of the run at block `first`, and then each block, with `bias` added to every
 * byte. */
typedef struct {
    void (*find_units)(const Panel *panel, int first, RunScales *run);
    void (*fold_block)(const Panel *panel, int block, const RunScales *run, int bias, Quads *out);
} Folder;

/* The running state of one row's softmax. */
typedef struct {
    float maximum, sum;
} Softmax;

typedef struct {
    const float *query, *key, *values;
    float decay, beta;
} DeltaToken;

typedef struct {
    /* Both are NULL for a format that the instruction set does not use. INT16 takes F16 panels that have `later`. */
    Prepare *prepare[FORMATS];
    Multiply *multiply[FORMATS];
    /* Goes with INT16. Writes `blocks` blocks of one key as a column of a panel that `is_rounded`. */
    void (*round_key)(const float *key, int blocks, int column, uint8_t *panel);
    const Folder *folders; /* There is one for each type, or none if the instruction set takes INT8_BLOCKS. */
    NmReading reading;     /* This holds until something better has been timed. */
    /* Up to NM_MAX_STREAMS products of one row each. Their panels have one depth and one type, which has no codebook.
     * Each is prefetched `lead` bytes beyond what is needed next. */
    void (*multiply_together)(const Product *products, int count, int lead);
    void (*decode_column)(const Panel *panel, int column, float scale, float *out);
    void (*norm)(const float *in, const float *weight, int size, float epsilon, float *out);
    void (*rotate)(float *head, const float *angles, int size, bool adjacent);
    float (*maximum)(const float *in, int count);
    /* The sum of exp(scale * in - shift). */
    float (*sum_exp)(const float *in, int count, float scale, float shift);

    /* These take a multiple of NM_BLOCK values. */
    void (*swiglu)(float *gate, const float *up, int count, NmClamp clamp);
    void (*gate)(const float *in, bool is_silu, int count, float *out);
    /* SiLU of the sum of each input times its row of the filter. Those rows are `stride` apart. */
    void (*convolve)(const float *const *inputs, const float *filter, int taps, int stride, int count, float *out);
    void (*add_scaled)(const float *in, float scale, int count, float *out);
    void (*to_halves)(const float *in, int count, uint16_t *out);

    /* From Q8_0 or Q4_0 blocks as a file has them. */
    void (*blocks_to_halves)(NmType type, const uint8_t *in, int blocks, uint16_t *out);

    /* One token of the delta rule, on NM_PANEL columns of a head's state: float[size][NM_PANEL]. */
    void (*learn)(float *state, int size, const DeltaToken *token, float *out);

    void (*add_to_rows)(const float *addend, int rows, float *tile);

    /* Adds row r of a tile, times weights[r], to row targets[r] of `out`. */
    void (*scatter)(const float *tile, int rows, const int32_t *targets, const float *weights, float *out,
                    size_t stride);

    /* Replaces scores, a tile for each page, by exp(score - maximum). Gives the factors by which the
     * rows' earlier terms shrink, in room for a multiple of NM_BLOCK. */
    void (*soften)(float *scores, int rows, int pages, Softmax *states, float *shrinks);

    /* For measuring the machine. The second returns how many multiply-adds it did. */
    void (*read_streams)(const uint8_t *data, size_t bytes, int streams);
    uint64_t (*repeat_dots)(int rounds);
} Kernels;

/* A matrix unit beside the vector unit. Its kernels read an operand's rows in whole tiles. */
enum { TILE_ROWS = 16 };

typedef struct {
    Prepare *prepare[FORMATS];   /* for the two formats of BF16 */
    Multiply *multiply[FORMATS]; /* for those, with F16 and BF16 panels, and for the two formats of runs */
    uint64_t (*repeat_dots)(int rounds);
} TileKernels;

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx_vnni_kernels, avx2_kernels, sse4_kernels, neon_kernels,
    portable_kernels;
extern const TileKernels amx_kernels;
