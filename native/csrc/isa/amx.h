/* How every kernel uses the eight tile registers:
 *
 *                     weights 6 | weights 7       A weight tile is 16 words of inputs by 16 columns.
 *        rows 4       sums 0    | sums 1          A band of up to 16 rows uses only the upper tiles. Rows beyond a
 *        rows 5       sums 2    | sums 3          band's end are multiplied too, and their sums are left unread.
 */
#pragma once
#include "isa/x86_512_vnni.h"

#include "isa/amx_config.h"
#include "kernels/kernels.h"

enum { BAND_ROWS = 2 * TILE_ROWS, SUMS_STRIDE = NM_PANEL * 4 };

/* The compilers' own intrinsics do not declare all the memory that they read. */
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define TILE_LOAD(tile, base, stride)                                                                                  \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_STREAM(tile, base, stride)                                                                                \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_STORE(tile, base, stride)                                                                                 \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_DOT(instruction, sums, rows, weights)                                                                     \
    __asm__ volatile(#instruction " %%tmm" #weights ", %%tmm" #rows ", %%tmm" #sums::)

/* Multiplies 64 bytes of each of a band's rows by words[16][NM_PANEL] of weights, and adds that to the sums. */
#define MULTIPLY_SLICE(instruction, in, in_stride, rows, weights)                                                      \
    do {                                                                                                               \
        TILE_STREAM(4, in, in_stride);                                                                                 \
        TILE_LOAD(6, weights, SUMS_STRIDE);                                                                            \
        TILE_DOT(instruction, 0, 4, 6);                                                                                \
        TILE_LOAD(7, (const uint8_t *)(weights) + TILE_BYTES, SUMS_STRIDE);                                            \
        TILE_DOT(instruction, 1, 4, 7);                                                                                \
        if ((rows) <= TILE_ROWS) break;                                                                                \
        TILE_STREAM(5, (const uint8_t *)(in) + TILE_ROWS * (in_stride), in_stride);                                    \
        TILE_DOT(instruction, 2, 5, 6);                                                                                \
        TILE_DOT(instruction, 3, 5, 7);                                                                                \
    } while (0)

INLINE void zero_sums(int rows) {
    TILE_ZERO(0);
    TILE_ZERO(1);
    if (rows <= TILE_ROWS) return;
    TILE_ZERO(2);
    TILE_ZERO(3);
}

/* These two take whole tiles of words[][NM_PANEL], even where `rows` does not fill them. */
INLINE void load_sums(int rows, const void *sums) {
    const uint8_t *upper = sums;
    TILE_LOAD(0, upper, SUMS_STRIDE);
    TILE_LOAD(1, upper + TILE_BYTES, SUMS_STRIDE);
    if (rows <= TILE_ROWS) return;
    const uint8_t *lower = upper + TILE_ROWS * SUMS_STRIDE;
    TILE_LOAD(2, lower, SUMS_STRIDE);
    TILE_LOAD(3, lower + TILE_BYTES, SUMS_STRIDE);
}

INLINE void store_sums(int rows, void *sums) {
    uint8_t *upper = sums;
    TILE_STORE(0, upper, SUMS_STRIDE);
    TILE_STORE(1, upper + TILE_BYTES, SUMS_STRIDE);
    if (rows <= TILE_ROWS) return;
    uint8_t *lower = upper + TILE_ROWS * SUMS_STRIDE;
    TILE_STORE(2, lower, SUMS_STRIDE);
    TILE_STORE(3, lower + TILE_BYTES, SUMS_STRIDE);
}

Prepare prepare_bf16;
Prepare prepare_split_bf16;
Multiply multiply_bf16_tiles;
Multiply multiply_split_bf16_tiles;
Multiply multiply_int8_tiles;
