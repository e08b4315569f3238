#include "runtime.h"
#include "cpu.h"
#include <stdlib.h>
#include <sys/mman.h>

enum { DEFAULT_TILE_ROWS = 5, HUGE_PAGE = 2 << 20 };

NmRuntime *nm_runtime_new(NmIsa isa, int threads, const int *cpus, bool spin) {
    NmRuntime *runtime = nm_isa_obstacle(isa) ? NULL : calloc(1, sizeof *runtime);
    if (!runtime) return NULL;
    runtime->kernels = kernels_of(isa), runtime->tiles = tile_kernels_of(isa);
    for (int type = 0; type < NM_TYPES; type++) runtime->tile_rows[type] = DEFAULT_TILE_ROWS;
    runtime->reading = runtime->kernels->reading;
    runtime->threads = threads, runtime->spin = spin;
    runtime->pool = pool_new(threads, cpus, spin);
    if (runtime->pool) return runtime;
    free(runtime);
    return NULL;
}

static void release_scratch(NmRuntime *runtime) {
    if (runtime->scratch) munmap(runtime->scratch, runtime->scratch_bytes);
    runtime->scratch = NULL, runtime->scratch_bytes = 0;
}

void nm_runtime_free(NmRuntime *runtime) {
    pool_free(runtime->pool);
    release_scratch(runtime);
    free(runtime);
}

void nm_runtime_stop(NmRuntime *runtime) { atomic_store(&runtime->stopped, true); }

void nm_set_reading(NmRuntime *runtime, NmReading reading) { runtime->reading = reading; }

NmReading nm_reading(const NmRuntime *runtime) { return runtime->reading; }

void nm_set_tile_rows(NmRuntime *runtime, NmType type, int rows) { runtime->tile_rows[type] = rows; }

int nm_tile_rows(const NmRuntime *runtime, NmType type) { return runtime->tile_rows[type]; }

size_t nm_scratch_bytes(const NmRuntime *runtime) { return runtime->scratch_bytes; }

uint8_t *shared_scratch(NmRuntime *runtime, size_t bytes) {
    if (runtime->scratch && bytes <= runtime->scratch_bytes) return runtime->scratch;
    release_scratch(runtime);
    bytes = round_up(bytes + bytes / 8 + 1, HUGE_PAGE);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    runtime->scratch_bytes = bytes;
    return runtime->scratch = memory;
}
