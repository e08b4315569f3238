/* Takes the tile unit and gives it back. Every x86 CPU calls release_tiles, so this is compiled for plain x86-64. */
#include "isa/amx_config.h"
#include "isa/cpu.h"
#include "kernels/kernels.h"
#include <stdalign.h>

enum { TILE_REGISTERS = 8 };

/* This is the layout that ldtilecfg reads. */
typedef struct {
    uint8_t palette;
    uint8_t start_row;
    uint8_t reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} TileConfig;

static _Thread_local bool is_configured;

void configure_tiles(void) {
    if (is_configured) return;
    alignas(CACHE_LINE) TileConfig config = {.palette = 1};
    for (int tile = 0; tile < TILE_REGISTERS; tile++) {
        config.rows[tile] = TILE_ROWS;
        config.bytes[tile] = TILE_BYTES;
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory");
    is_configured = true;
}

void release_tiles(void) {
    if (!is_configured) return;
    __asm__ volatile("tilerelease" ::: "memory");
    is_configured = false;
}
