/* The simplest loops that saturate memory and the int8 units. A profile compares the kernels with them. */
#pragma once
#include "kernels/vector.h"

static void read_streams(const uint8_t *data, size_t bytes, int streams) {
    const size_t length = bytes / streams / CACHE_LINE * CACHE_LINE;
    Words sum = {0};
    for (size_t offset = 0; offset < length; offset += CACHE_LINE)
        for (int stream = 0; stream < streams; stream++) sum += load_words(data + stream * length + offset);
    __asm__ volatile("" ::"m"(sum));
}

/* Repeats full 8-bit dot products into 32-bit sums. 4-bit weights can beat this where sums start in 16 bits. */
static uint64_t repeat_dots(int rounds) {
    enum { CHAINS = 12 };
    volatile Words operand = splat_word(0x01020304);
    Words codes = operand;
    Ints sums[CHAINS] = {0};
    for (int round = 0; round < rounds; round++)
        FOR_UNROLLED (int chain = 0; chain < CHAINS; chain++) {
            if (PARTIAL_LIMIT) sums[chain] += dot_finish(dot_add((Ints){0}, codes, operand));
            else sums[chain] = pinned(dot_add(sums[chain], codes, codes));
        }
    FOR_UNROLLED (int chain = 0; chain < CHAINS; chain++) operand = (Words)sums[chain];
    return (uint64_t)rounds * CHAINS * LANES * 4;
}
