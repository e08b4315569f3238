/* The table that each instruction set fills. Everything above it is compiled once. */
#pragma once
#include "../layout.h"

/* Turns `blocks` blocks of one row into an operand's format, `stride` bytes apart. */
typedef void Prepare(const float *in, int blocks, void *out, size_t stride);

/* tile = operand x panel, or tile += that with `accumulate`. */
typedef void Multiply(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate);

/* A core reads memory faster from a few streams at once than from one. */
enum { MOST_STREAMS = 4 };

typedef struct {
    Panel panel;
    const Int8Block *operand;
    float *tile;
} Product;

/* The running state of one row's softmax. */
typedef struct {
    float maximum, sum;
} Softmax;

typedef struct {
    const float *query, *key, *values;
    float decay, beta;
} DeltaToken;

typedef struct {
    Prepare *prepare_int8;
    Multiply *multiply_int8, *multiply_float;
    /* NULL where they would gain nothing. Blocks of `in` are `in_stride` floats apart, and the panel has halves
     * and `later`. */
    void (*prepare_int16)(const float *in, size_t in_stride, int blocks, void *out, size_t stride);
    Multiply *multiply_int16;
    int streams; /* an even number */
    /* Up to that many products of one row each. Their panels have one depth and one type, which has no codebook. */
    void (*multiply_together)(const Product *products, int count);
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

/* A matrix unit beside the vector unit. It takes BFLOAT16 operands and every weight type. */
typedef struct {
    Prepare *prepare;
    Multiply *multiply;
} TileKernels;

extern const Kernels avx512_vnni_kernels, avx512_kernels, avx_vnni_kernels, avx2_kernels, sse4_kernels, neon_kernels,
    portable_kernels;
extern const TileKernels amx_kernels;
