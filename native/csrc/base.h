/* Small helpers that every file uses.
 *
 * The folders depend one way. Each may include only those that are listed above it:
 *
 *   platform/   what the operating system provides
 *   kernels/    the layouts of weights and rows, and the inner loops, written once for vectors of any width
 *   isa/        those loops compiled for each instruction set, and the choice among the instruction sets
 *   runtime/    a worker's threads, its scratch memory, and its channel to other workers
 *   ops/        the operations of a model, which divide their work among the threads
 *   programs/   the replay of recorded operations, for one step or for several
 */
#pragma once
#include "numoe.h"
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

/* SHUFFLE numbers the lanes of `first` and then those of `second`, and makes a vector of the lanes that are listed. */
#ifdef __clang__
#define UNROLL_FULLY _Pragma("clang loop unroll(full)")
#define SHUFFLE(first, second, ...) __builtin_shufflevector(first, second, __VA_ARGS__)
#else
#define UNROLL_FULLY _Pragma("GCC unroll 32")
#define SHUFFLE(first, second, ...) __builtin_shuffle(first, second, (__typeof__(first)){__VA_ARGS__})
#endif

#ifndef FOR_UNROLLED /* Test builds make this a plain `for`, and compile far sooner. */
#define FOR_UNROLLED UNROLL_FULLY for
#endif
#define FOR_UNROLLED_BY_4 _Pragma("GCC unroll 4") for
#define FOR_ROLLED _Pragma("GCC unroll 1") for

enum { CACHE_LINE = 64 };

#define LOWEST_EXPONENT (-60.0f) /* Powers of e below this would make later products subnormal. */

INLINE int smaller(int first, int second) { return first < second ? first : second; }
INLINE int larger(int first, int second) { return first > second ? first : second; }
INLINE int divide_up(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }
INLINE size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

/* Cuts `total` into `ranges` nearly equal ranges, and returns where range `index` begins. */
INLINE int range_start(int total, int ranges, int index) { return (int64_t)total * index / ranges; }

INLINE float *row_at(const NmRows *rows, int row) { return rows->data + (size_t)row * rows->stride; }

INLINE int end_of(const NmSequence *sequence) { return sequence->position + sequence->rows; }
INLINE int position_of(const NmSequence *sequence, int row) { return sequence->position + row - sequence->first_row; }

INLINE const NmSequence *sequence_of(const NmStep *step, int row) {
    const NmSequence *sequence = step->sequences;
    for (int count = step->sequence_count; count > 1; count -= count / 2)
        if (sequence[count / 2].first_row <= row) sequence += count / 2;
    return sequence;
}

INLINE void prefetch_floats(const float *floats, int count) {
    for (int i = 0; i < count; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(floats + i);
}

INLINE float logistic(float value) { return 1 / (1 + expf(-value)); }

INLINE float softplus(float value) {
    enum { LINEAR_FROM = 20 };
    return value > LINEAR_FROM ? value : log1pf(expf(value));
}
