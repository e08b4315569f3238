/* Compiles every kernel for the instruction set that includes it, into the table named KERNELS. */
#pragma once
#include "ceilings.h"
#include "delta.h"
#include "multiply_float.h"
#include "multiply_int8.h"
#include "rowwise.h"
#ifdef HAS_PAIR_ADD
#include "multiply_int16.h"
#endif

#ifndef READ_STREAMS
#define READ_STREAMS MOST_STREAMS
#endif

const Kernels KERNELS = {
    .prepare_int8 = prepare_int8,
    .multiply_int8 = multiply_int8,
    .multiply_float = multiply_float,
#ifdef HAS_PAIR_ADD
    .prepare_int16 = prepare_int16,
    .multiply_int16 = multiply_int16,
#endif
    .streams = READ_STREAMS,
    .multiply_together = multiply_together,
    .decode_column = decode_column,
    .norm = norm,
    .rotate = rotate,
    .maximum = maximum,
    .sum_exp = sum_exp,
    .swiglu = swiglu,
    .gate = gate,
    .convolve = convolve,
    .blocks_to_halves = blocks_to_halves,
    .learn = learn,
    .add_to_rows = add_to_rows,
    .add_scaled = add_scaled,
    .to_halves = to_halves,
    .scatter = scatter,
    .soften = soften,
    .read_streams = read_streams,
    .repeat_dots = repeat_dots,
};
