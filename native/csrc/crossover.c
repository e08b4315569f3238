/* Times the kernels that can do the same product, and keeps the faster on this machine. */
#include "ops/operand.h"
#include <limits.h>

enum { BLOCKS = 64, ROUNDS = 8 };

typedef struct {
    Panel panel;
    const uint8_t *operand;
    float *tile;
} Trial;

static void keep_least(int64_t *least, int64_t time) { *least = time < *least ? time : *least; }

/* The best round, which also leaves out the tile unit's waking up. */
static int64_t time_product(Multiply *multiply, const Trial *trial, int rows) {
    int64_t best = INT64_MAX;
    for (int round = 0; round < ROUNDS; round++) {
        int64_t started = now_ns();
        multiply(&trial->panel, trial->operand, rows, trial->tile, false);
        keep_least(&best, now_ns() - started);
    }
    return best;
}

int nm_measure_crossover(NmRuntime *runtime) {
    static const int candidates[] = {64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2};
    size_t bytes = panel_bytes(NM_Q4_0, BLOCKS);
    size_t operand = reserve(&bytes, candidates[0] * BLOCKS * block_bytes(BFLOAT16));
    size_t tile = reserve(&bytes, candidates[0] * NM_PANEL * sizeof(float));
    uint8_t *memory = runtime->tiles ? shared_scratch(runtime, bytes) : NULL;
    if (!memory) return 0;
    memset(memory, 0x3C, bytes); /* an ordinary number in every format */
    Trial trial = {{memory, NM_Q4_0, BLOCKS, .next = memory}, memory + operand, (float *)(memory + tile)};
    runtime->crossover = INT_MAX;
    for (size_t i = 0; i < sizeof candidates / sizeof *candidates; i++) {
        int rows = candidates[i];
        if (time_product(runtime->tiles->multiply, &trial, rows) >=
            time_product(runtime->kernels->multiply_int8, &trial, rows))
            break;
        runtime->crossover = rows;
    }
    return runtime->crossover == INT_MAX ? 0 : runtime->crossover;
}

/* Some AVX2 CPUs have one integer multiplier, and two for floats. */
void nm_measure_attention(NmRuntime *runtime) {
    enum { PAGES = 4, ROWS = 96 };
    size_t bytes = panel_bytes(NM_F16, PAGES);
    size_t operand = reserve(&bytes, ROWS * PAGES * block_bytes(FLOAT32));
    size_t tile = reserve(&bytes, ROWS * NM_PANEL * sizeof(float));
    uint8_t *memory = runtime->attends_in_int16 ? shared_scratch(runtime, bytes) : NULL;
    if (!memory) return;
    memset(memory, 0x3C, bytes);
    const uint8_t *later[PAGES] = {memory, memory, memory, memory};
    Trial trial = {{memory, NM_F16, PAGES, .later = later}, memory + operand, (float *)(memory + tile)};
    int64_t in_floats = INT64_MAX, in_integers = INT64_MAX;
    for (int turn = 0; turn < ROUNDS; turn++) {
        keep_least(&in_floats, time_product(runtime->kernels->multiply_float, &trial, ROWS));
        keep_least(&in_integers, time_product(runtime->kernels->multiply_int16, &trial, ROWS));
    }
    runtime->attends_in_int16 = in_integers < in_floats;
}
