/* What a worker's operations run on: its kernels, its threads and their scratch memory. */
#pragma once
#include "kernels/kernels.h"
#include "runtime/pool.h"
#include <stdatomic.h>

struct NmRuntime {
    const Kernels *kernels;
    const TileKernels *tiles; /* This is NULL without a matrix unit. */
    int tile_rows[NM_TYPES];  /* For each type, the fewest rows that go to the tiles. */
    NmReading reading;
    Pool *pool;
    int threads; /* Operations cut their work for this many. */
    bool spin;
    atomic_bool stopped;
    uint8_t *scratch;
    size_t scratch_bytes;
};

/* Returns memory that all threads share for one operation, or NULL if there is not enough. */
uint8_t *shared_scratch(NmRuntime *runtime, size_t bytes);

/* Lays arrays out in one allocation. Returns the offset of `bytes` more, and grows `*total` by them. */
INLINE size_t reserve(size_t *total, size_t bytes) {
    const size_t offset = *total;
    *total += round_up(bytes, CACHE_LINE);
    return offset;
}
