/* Any weight type on AMX tiles: a slab of the panel is decoded to BF16 once, and meets every row.
 *
 *                     weights 6 | weights 7       A weight tile is 16 pairs of inputs by 16 columns.
 *        rows 4       sums 0    | sums 1          Up to 32 rows are split evenly between two tiles,
 *        rows 5       sums 2    | sums 3          so that no tile multiplies padding.
 */
#include "x86_512_vnni.h"

#include "../kernels/kernels.h"
#include "../kernels/prefetch.h"
#include "../kernels/unpack.h"
#include <stdalign.h>

enum { TILE_ROWS = 16, TILE_BYTES = 64, BAND_ROWS = 2 * TILE_ROWS };
enum { SLAB_BLOCKS = 16 }; /* 32 KiB of BF16, which stays in L1 */

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} TileConfig;

typedef Words WeightTile[TILE_ROWS];

/* The compilers' own intrinsics do not declare all the memory that they read. */
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory")
#define TILE_ZERO(t) __asm__ volatile("tilezero %%tmm" #t::)
#define TILE_LOAD(t, base, stride)                                                                                     \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_STREAM(t, base, stride)                                                                                   \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #t::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_STORE(t, base, stride)                                                                                    \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" ::"r"(base), "r"((long)(stride)) : "memory")
#define TILE_DOT(sums, rows, weights) __asm__ volatile("tdpbf16ps %%tmm" #weights ", %%tmm" #rows ", %%tmm" #sums::)

/* Two BF16 values a lane, rounded to nearest. */
INLINE Words bf16_pairs(Floats low, Floats high) {
    return ((Words)low + 0x8000) >> 16 | (((Words)high + 0x8000) & 0xFFFF0000);
}

/* Inputs i and i + 16 of a block make pair i, here and in the weights: no lane has to move. */
static void prepare(const float *in, int blocks, void *out, size_t stride) {
    for (int b = 0; b < blocks; b++, in += NM_BLOCK)
        store_words((uint8_t *)out + b * stride, bf16_pairs(load_floats(in), load_floats(in + LANES)));
}

INLINE void decode_quantised(NmType type, const Panel *panel, int block, WeightTile *restrict out) {
    const int bytes = panel_bytes(type, parts_of(type)) / parts_of(type);
    prefetch(ahead_of(type, panel, (size_t)block * bytes, PREFETCH_BYTES), bytes);
    Numbers numbers;
    const Place at = place_of(type, panel, block, numbers);
    FOR_ROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        Codes codes;
        read_codes(type, further(at, v * LANES), &codes);
        FOR_UNROLLED (int i = 0; i < TILE_ROWS; i++)
            out[v][i] = bf16_pairs(decoded(type, &codes, i), decoded(type, &codes, i + TILE_ROWS));
    }
}

INLINE void decode_floats(NmType type, const Panel *panel, int block, WeightTile *out) {
    const uint8_t *weights = float_block(type, panel, block);
    if (panel->later)
        FOR_ROLLED (int i = 0; i < panel->later_bytes; i += CACHE_LINE) __builtin_prefetch(panel->later[block] + i);
    for (int i = 0; i < TILE_ROWS; i++)
        FOR_UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            out[v][i] = bf16_pairs(float_weights(type, weights, i, v * LANES),
                                   float_weights(type, weights, i + TILE_ROWS, v * LANES));
}

static void decode_block(const Panel *panel, int block, WeightTile *out) {
    switch (panel->type) {
#define DECODE_CASE(TYPE)                                                                                              \
    case TYPE: decode_quantised(TYPE, panel, block, out); break;
        EACH_QUANTISED_TYPE(DECODE_CASE)
    case NM_F16: decode_floats(NM_F16, panel, block, out); break;
    case NM_BF16: decode_floats(NM_BF16, panel, block, out); break;
    case NM_F32: decode_floats(NM_F32, panel, block, out); break;
    }
}

static void configure(int upper, int lower) {
    alignas(CACHE_LINE)
        TileConfig config = {.palette = 1, .rows = {upper, upper, lower, lower, upper, lower, TILE_ROWS, TILE_ROWS}};
    for (int t = 0; t < 8; t++) config.bytes[t] = TILE_BYTES;
    TILE_CONFIGURE(config);
}

static void multiply_band(WeightTile slab[][PANEL_VECTORS], int blocks, const uint8_t *in, size_t block_stride,
                          int upper, float *sums, bool accumulate) {
    const size_t stride = NM_PANEL * sizeof(float);
    float *lower_sums = sums + upper * NM_PANEL;
    if (accumulate) {
        TILE_LOAD(0, sums, stride);
        TILE_LOAD(1, sums + LANES, stride);
        TILE_LOAD(2, lower_sums, stride);
        TILE_LOAD(3, lower_sums + LANES, stride);
    } else {
        TILE_ZERO(0);
        TILE_ZERO(1);
        TILE_ZERO(2);
        TILE_ZERO(3);
    }
    for (int b = 0; b < blocks; b++, in += block_stride) {
        TILE_STREAM(4, in, TILE_BYTES);
        TILE_LOAD(6, slab[b][0], TILE_BYTES);
        TILE_DOT(0, 4, 6);
        TILE_LOAD(7, slab[b][1], TILE_BYTES);
        TILE_DOT(1, 4, 7);
        TILE_STREAM(5, in + upper * TILE_BYTES, TILE_BYTES);
        TILE_DOT(2, 5, 6);
        TILE_DOT(3, 5, 7);
    }
    TILE_STORE(0, sums, stride);
    TILE_STORE(1, sums + LANES, stride);
    TILE_STORE(2, lower_sums, stride);
    TILE_STORE(3, lower_sums + LANES, stride);
}

/* Takes two rows or more. The configuration is loaded in every call: other code may change it. */
static void multiply(const Panel *panel, const void *operand, int rows, float *tile, bool accumulate) {
    alignas(CACHE_LINE) WeightTile slab[SLAB_BLOCKS][PANEL_VECTORS];
    const size_t block_stride = (size_t)rows * TILE_BYTES;
    int bands = divide_up(rows, BAND_ROWS), configured = 0;
    for (int first = 0; first < panel->blocks; first += SLAB_BLOCKS) {
        int blocks = smaller(SLAB_BLOCKS, panel->blocks - first);
        for (int b = 0; b < blocks; b++) decode_block(panel, first + b, slab[b]);
        for (int band = 0, row = 0; band < bands; band++) {
            int height = divide_up(rows - row, bands - band), upper = divide_up(height, 2);
            if (height != configured) configure(upper, height - upper);
            configured = height;
            multiply_band(slab, blocks, (const uint8_t *)operand + first * block_stride + row * TILE_BYTES,
                          block_stride, upper, tile + row * NM_PANEL, accumulate || first);
            row += height;
        }
    }
}

const TileKernels amx_kernels = {prepare, multiply};
