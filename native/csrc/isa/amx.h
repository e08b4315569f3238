/* How every kernel uses the eight tile registers:
 *
 *                     weights 6 | weights 7       A weight tile is 16 words of inputs by 16 columns.
 *        rows 4       sums 0    | sums 1          A band of up to 16 rows uses only the upper quadrants. Rows beyond a
 *        rows 5       sums 2    | sums 3          band's end are multiplied too, and their sums are left unread.
 *
 * A slice is 64 bytes of each row, and takes one dot product for each quadrant of the sums. A tile instruction that
 * waits for its operands soon holds up the whole core. So kernels put a little vector work between each load and its
 * dot product, and then both units stay busy. */
#pragma once
#define STREAM_LOCALITY 2
#include "isa/x86_512_vnni.h"

#include "isa/amx_config.h"
#include "kernels/kernels.h"
#include "kernels/prefetch.h"

enum { BAND_ROWS = 2 * TILE_ROWS, QUADRANTS = 4, SUMS_STRIDE = NM_PANEL * 4 };

/* The compilers' own intrinsics do not declare all the memory that they read. */
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define TILE_LOAD(tile, base, stride)                                                                                  \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(base), "r"((int64_t)(stride)) : "memory")
#define TILE_STREAM(tile, base, stride)                                                                                \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile::"r"(base), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(tile, base, stride)                                                                                 \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(base), "r"((int64_t)(stride)) : "memory")
#define TILE_DOT(instruction, sums, rows, weights)                                                                     \
    __asm__ volatile(#instruction " %%tmm" #weights ", %%tmm" #rows ", %%tmm" #sums::)

/* An instruction names its tiles by constants. This runs ACTION(sums, rows, weights) with those of one quadrant. */
#define IN_QUADRANT(quadrant, ACTION)                                                                                  \
    do {                                                                                                               \
        switch (quadrant) {                                                                                            \
        case 0: ACTION(0, 4, 6); break;                                                                                \
        case 1: ACTION(1, 4, 7); break;                                                                                \
        case 2: ACTION(2, 5, 6); break;                                                                                \
        default: ACTION(3, 5, 7); break;                                                                               \
        }                                                                                                              \
    } while (0)

INLINE bool has_quadrant(int rows, int quadrant) { return rows > quadrant / 2 * TILE_ROWS; }

/* Loads what this quadrant needs of a slice and the quadrants before it did not. The weights are words[16][NM_PANEL].
 * Rows are read once for each panel, so they are kept out of L1. */
INLINE void load_factors(int quadrant, const void *in, size_t in_stride, const void *weights) {
    if (quadrant == 0) TILE_STREAM(4, in, in_stride);
    if (quadrant == 0) TILE_LOAD(6, weights, SUMS_STRIDE);
    if (quadrant == 1) TILE_LOAD(7, (const uint8_t *)weights + TILE_BYTES, SUMS_STRIDE);
    if (quadrant == 2) TILE_STREAM(5, (const uint8_t *)in + TILE_ROWS * in_stride, in_stride);
}

#define INT8_DOT(sums, rows, weights) TILE_DOT(tdpbssd, sums, rows, weights)
INLINE void add_int8_dots(int quadrant) { IN_QUADRANT(quadrant, INT8_DOT); }

#define BF16_DOT(sums, rows, weights) TILE_DOT(tdpbf16ps, sums, rows, weights)
INLINE void add_bf16_dots(int quadrant) { IN_QUADRANT(quadrant, BF16_DOT); }

#define ZERO_SUMS(sums, rows, weights) TILE_ZERO(sums)
INLINE void zero_quadrant(int quadrant) { IN_QUADRANT(quadrant, ZERO_SUMS); }

INLINE size_t quadrant_offset(int quadrant) {
    return quadrant / 2 * TILE_ROWS * SUMS_STRIDE + quadrant % 2 * TILE_BYTES;
}

/* These two take all 16 rows of a quadrant of `band`, which is words[BAND_ROWS][NM_PANEL]. */
#define LOAD_SUMS(sums, rows, weights) TILE_LOAD(sums, (const uint8_t *)band + quadrant_offset(sums), SUMS_STRIDE)
INLINE void load_quadrant(int quadrant, const void *band) { IN_QUADRANT(quadrant, LOAD_SUMS); }

#define STORE_SUMS(sums, rows, weights) TILE_STORE(sums, (uint8_t *)band + quadrant_offset(sums), SUMS_STRIDE)
INLINE void store_quadrant(int quadrant, void *band) { IN_QUADRANT(quadrant, STORE_SUMS); }

INLINE void store_band(int rows, void *band) {
    FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++)
        if (has_quadrant(rows, quadrant)) store_quadrant(quadrant, band);
}

/* Spreads the steps that decode the next slab over the dot products of this one. Each band adds as many dots as a slab
 * has steps, or more. */
typedef struct {
    unsigned steps, done;
    int dots_per_step, dots_until_step;
} Pace;

INLINE Pace pace_for(int rows) { return (Pace){.dots_per_step = divide_up(rows, BAND_ROWS)}; }

INLINE void restart(Pace *pace, int steps) {
    pace->steps = steps;
    pace->done = 0;
    pace->dots_until_step = 1;
}

/* Call this once for each dot product. */
INLINE bool is_step_due(Pace *pace) {
    pace->dots_until_step--;
    if (pace->dots_until_step || pace->done == pace->steps) return false;
    pace->dots_until_step = pace->dots_per_step;
    return true;
}

INLINE void prefetch_to_l2(const uint8_t *line) { prefetch_stream(line, CACHE_LINE); }

/* Fetches the next panel into L2 while this one is decoded. It goes through several parts of the panel side by side,
 * because the CPU's own prefetcher then runs ahead in as many pages. That prefetcher follows one stream in a page. */
typedef struct {
    const uint8_t *next;
    size_t part_bytes;
    size_t step_bytes;
    bool has_four_parts; /* Otherwise it has two. */
    Lookahead other;
    int other_lines;
} PanelFetch;

enum { LEAST_QUARTER_BYTES = 4096 };

/* A step may leave this much of a line unasked for. The CPU's prefetcher fills such gaps. */
enum { FETCH_SLACK_BYTES = 16 };

INLINE PanelFetch fetch_of_next(const Panel *panel, int steps_per_block) {
    const size_t run_bytes = panel_bytes(panel->type, RUN_BLOCKS);
    const bool has_four_parts = run_bytes * panel->blocks >= 4 * LEAST_QUARTER_BYTES * RUN_BLOCKS;
    const size_t run_share = has_four_parts ? run_bytes / 4 : run_bytes / 2;
    return (PanelFetch){
        .next = panel->next,
        .part_bytes = run_share * panel->blocks / RUN_BLOCKS,
        .step_bytes = run_share / (RUN_BLOCKS * steps_per_block),
        .has_four_parts = has_four_parts,
        .other = {panel->other, panel->other + panel->other_bytes},
        .other_lines = panel->other ? divide_up(panel->other_bytes, panel->blocks * steps_per_block * CACHE_LINE) : 0};
}

INLINE void fetch_step(PanelFetch *fetch) {
    FOR_ROLLED (size_t offset = 0; offset + FETCH_SLACK_BYTES < fetch->step_bytes; offset += CACHE_LINE)
        FOR_UNROLLED (int part = 0; part < 4; part++)
            if (part < 2 || fetch->has_four_parts) prefetch_to_l2(fetch->next + part * fetch->part_bytes + offset);
    fetch->next += fetch->step_bytes;
    if (fetch->other_lines) fetch_lines(&fetch->other, fetch->other_lines);
}

Prepare prepare_bf16;
Prepare prepare_split_bf16;
Multiply multiply_bf16_tiles;
Multiply multiply_bf16_row;
Multiply multiply_split_bf16_tiles;
Multiply multiply_int8_tiles;
void store_paired_value(const float *value, int token, uint8_t *square);
void attend_paired_span(const PairedSpan *span);
