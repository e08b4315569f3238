/* The table of the tile unit's kernels. */
#include "isa/amx.h"
#include <stdalign.h>

static uint64_t repeat_dots(int rounds) {
    alignas(CACHE_LINE) uint8_t bytes[TILE_ROWS][TILE_BYTES];
    memset(bytes, 0x3C, sizeof bytes);
    configure_tiles();
    FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) zero_quadrant(quadrant);
    TILE_LOAD(4, bytes, TILE_BYTES);
    TILE_LOAD(5, bytes, TILE_BYTES);
    TILE_LOAD(6, bytes, TILE_BYTES);
    TILE_LOAD(7, bytes, TILE_BYTES);
    for (int round = 0; round < rounds; round++)
        FOR_UNROLLED (int quadrant = 0; quadrant < QUADRANTS; quadrant++) add_int8_dots(quadrant);
    return (uint64_t)rounds * BAND_ROWS * NM_PANEL * TILE_BYTES;
}

static void stream_rows(const void *in, size_t in_stride, int rows, size_t bytes, void *out, size_t out_stride) {
    for (int r = 0; r < rows; r++)
        for (size_t i = 0; i < bytes; i += CACHE_LINE)
            _mm512_stream_si512((void *)((uint8_t *)out + r * out_stride + i),
                                (__m512i)load_words((const uint8_t *)in + r * in_stride + i));
    _mm_sfence();
}

const TileKernels amx_kernels = {
    .prepare[BFLOAT16] = prepare_bf16,
    .prepare[SPLIT_BFLOAT16] = prepare_split_bf16,
    .multiply[BFLOAT16] = multiply_bf16_tiles,
    .multiply[SPLIT_BFLOAT16] = multiply_split_bf16_tiles,
    .multiply[LONG_RUNS] = multiply_int8_tiles,
    .multiply_row = multiply_bf16_row,
    .store_value = store_paired_value,
    .attend = attend_paired_span,
    .stream_rows = stream_rows,
    .reading = {.streams = 4, .lead = 512},
    .repeat_dots = repeat_dots,
};
