/* The simplest loops that saturate memory and the int8 units. A profile compares kernels to them. */
#pragma once
#include "vector.h"

static void read_streams(const uint8_t *data, size_t bytes, int streams) {
    const size_t length = bytes / streams / CACHE_LINE * CACHE_LINE;
    Words sum = {0};
    for (size_t at = 0; at < length; at += CACHE_LINE)
        for (int s = 0; s < streams; s++) sum += load_words(data + s * length + at);
    __asm__ volatile("" ::"m"(sum));
}

/* Full 8-bit dot products into 32-bit sums. 4-bit weights can beat this where sums start in 16 bits. */
static uint64_t repeat_dots(int rounds) {
    enum { CHAINS = 12 };
    volatile Words operand = splat_word(0x01020304);
    Words codes = operand;
    Ints sums[CHAINS] = {0};
    for (int round = 0; round < rounds; round++)
        FOR_UNROLLED (int c = 0; c < CHAINS; c++) {
            sums[c] = PARTIAL_LIMIT ? sums[c] + dot_finish(dot_add((Ints){0}, codes, operand))
                                    : pinned(dot_add(sums[c], codes, codes));
        }
    FOR_UNROLLED (int c = 0; c < CHAINS; c++) operand = (Words)sums[c];
    return (uint64_t)rounds * CHAINS * LANES * 4;
}
