/* Takes the tile unit and gives it back, and names its kernels. */
#include "amx.h"
#include "../cpu.h"
#include <stdalign.h>

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} TileConfig;

static _Thread_local bool is_configured;

void configure_tiles(void) {
    if (is_configured) return;
    alignas(CACHE_LINE) TileConfig config = {.palette = 1};
    for (int t = 0; t < 8; t++) {
        config.rows[t] = TILE_ROWS;
        config.bytes[t] = TILE_BYTES;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory");
    is_configured = true;
}

/* Every CPU calls this, so it is compiled without AVX-512. */
__attribute__((target("no-avx"))) void release_tiles(void) {
    if (!is_configured) return;
    __asm__ volatile("tilerelease" ::: "memory");
    is_configured = false;
}

static uint64_t repeat_dots(int rounds) {
    alignas(CACHE_LINE) uint8_t bytes[TILE_ROWS][TILE_BYTES];
    memset(bytes, 0x3C, sizeof bytes);
    configure_tiles();
    zero_sums(BAND_ROWS);
    TILE_LOAD(4, bytes, TILE_BYTES);
    TILE_LOAD(5, bytes, TILE_BYTES);
    TILE_LOAD(6, bytes, TILE_BYTES);
    TILE_LOAD(7, bytes, TILE_BYTES);
    for (int round = 0; round < rounds; round++) {
        TILE_DOT(tdpbssd, 0, 4, 6);
        TILE_DOT(tdpbssd, 1, 4, 7);
        TILE_DOT(tdpbssd, 2, 5, 6);
        TILE_DOT(tdpbssd, 3, 5, 7);
    }
    return (uint64_t)rounds * BAND_ROWS * NM_PANEL * TILE_BYTES;
}

const TileKernels amx_kernels = {
    .prepare[BFLOAT16] = prepare_bf16,
    .prepare[SPLIT_BFLOAT16] = prepare_split_bf16,
    .multiply[BFLOAT16] = multiply_bf16_tiles,
    .multiply[SPLIT_BFLOAT16] = multiply_split_bf16_tiles,
    .multiply[LONG_RUNS] = multiply_int8_tiles,
    .multiply[SHORT_RUNS] = multiply_int8_tiles,
    .repeat_dots = repeat_dots,
};
