#pragma once
#include "kernels/kernels.h"
#include "pool.h"
#include <stdatomic.h>

struct NmRuntime {
    const Kernels *kernels;
    const TileKernels *tiles;
    int tile_rows[NM_TYPES]; /* the fewest rows that go to the tiles */
    NmReading reading;
    Pool *pool;
    int threads;
    bool spin;
    atomic_bool stopped;
    uint8_t *scratch;
    size_t scratch_bytes;
};

/* Memory that all threads share for one operation. NULL if there is not enough. */
uint8_t *shared_scratch(NmRuntime *runtime, size_t bytes);

/* Lays arrays out in one allocation: returns the offset for `bytes` more, and grows `*total`. */
INLINE size_t reserve(size_t *total, size_t bytes) {
    size_t offset = *total;
    *total += round_up(bytes, CACHE_LINE);
    return offset;
}
