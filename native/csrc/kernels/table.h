/* Compiles every kernel for the instruction set that includes it, into the table named KERNELS. */
#pragma once
#include "kernels/multiply_float.h"
#include "kernels/peak_loops.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#ifdef TAKES_RUNS
#include "kernels/multiply_runs.h"
#else
#include "kernels/multiply_blocks.h"
#endif
#ifdef HAS_PAIR_ADD
#include "kernels/multiply_int16.h"
#endif

#ifndef READ_STREAMS
#define READ_STREAMS NM_MAX_STREAMS
#endif

static void multiply_int8(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    if (!accumulate) memset(tile, 0, rows * NM_PANEL * sizeof(float));
    const Product product = {.panel = *panel, .operand = operand, .tile = tile};
    add_products(&product, 1, rows, PREFETCH_BYTES);
}

static void multiply_together(const Product *products, int count, int lead) {
    for (int i = 0; i < count; i++) memset(products[i].tile, 0, NM_PANEL * sizeof(float));
    add_products(products, count, 1, lead);
}

const Kernels KERNELS = {
#ifdef TAKES_RUNS
    .prepare[LONG_RUNS] = prepare_long_runs,
    .prepare[SHORT_RUNS] = prepare_short_runs,
    .multiply[LONG_RUNS] = multiply_int8,
    .multiply[SHORT_RUNS] = multiply_int8,
    .folders = folders,
#else
    .prepare[INT8_BLOCKS] = prepare_blocks,
    .prepare[INT8_HALVES] = PARTIAL_LIMIT ? prepare_halves : prepare_blocks,
    .multiply[INT8_BLOCKS] = multiply_int8,
    .multiply[INT8_HALVES] = multiply_int8,
#endif
    .prepare[FLOAT32] = prepare_float,
    .multiply[FLOAT32] = multiply_float,
#ifdef HAS_PAIR_ADD
    .prepare[INT16] = prepare_int16,
    .multiply[INT16] = multiply_int16,
    .round_key = round_key,
#endif
    .reading = {.streams = READ_STREAMS, .lead = 0},
    .multiply_together = multiply_together,
    .decode_column = decode_column,
    .norm = norm,
    .rotate = rotate,
    .maximum = maximum,
    .sum_exp = sum_exp,
    .to_probabilities = to_probabilities,
    .activate = activate,
    .gelu = gelu,
    .soft_cap = soft_cap,
    .gate = gate,
    .convolve = convolve,
    .blocks_to_halves = blocks_to_halves,
    .dot = dot,
    .add_gated = add_gated,
    .mix_streams = mix_streams,
    .pool = pool,
    .add_channel_decays = add_channel_decays,
    .open_chunk = open_chunk,
    .weigh_chunk = weigh_chunk,
    .run_strip = run_strip,
    .sum_positives = sum_positives,
    .copy_rows = copy_rows,
    .add_to_rows = add_to_rows,
    .add_scaled = add_scaled,
    .to_halves = to_halves,
    .scatter = scatter,
    .softmax = softmax,
    .read_streams = read_streams,
    .repeat_dots = repeat_dots,
};
