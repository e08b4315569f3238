/* Small helpers that every file uses. */
#pragma once
#include "numoe.h"
#include <string.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline))
#ifndef FOR_UNROLLED /* Test builds make it a plain `for`, and compile far sooner. */
#define FOR_UNROLLED _Pragma("GCC unroll 32") for
#endif
#define FOR_UNROLLED_BY_4 _Pragma("GCC unroll 4") for
#define FOR_ROLLED _Pragma("GCC unroll 1") for

enum { CACHE_LINE = 64 };

#define LOWEST_EXPONENT (-60.0f) /* Powers of e below this would make later products subnormal. */

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }

/* Where part `index` of `parts` nearly equal parts of `total` begins. */
INLINE int part_start(int total, int parts, int index) { return (int64_t)total * index / parts; }

INLINE float *row_at(const NmRows *rows, int row) { return rows->data + (size_t)row * rows->stride; }

INLINE int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}
