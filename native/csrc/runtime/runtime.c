#include "runtime/runtime.h"
#include "isa/isa.h"
#include "platform/platform.h"
#include <stdlib.h>

enum { DEFAULT_TILE_ROWS = 5 };
enum { HUGE_PAGE_BYTES = 2 << 20 };

NmRuntime *nm_runtime_new(NmIsa isa, int threads, const NmCpu *cpus, bool spin) {
    if (nm_isa_obstacle(isa)) return NULL;
    NmRuntime *runtime = calloc(1, sizeof *runtime);
    if (!runtime) return NULL;
    runtime->kernels = kernels_of(isa);
    runtime->tiles = tile_kernels_of(isa);
    for (int type = 0; type < NM_TYPES; type++) runtime->tile_rows[type] = DEFAULT_TILE_ROWS;
    runtime->reading = runtime->tiles ? runtime->tiles->reading : runtime->kernels->reading;
    runtime->threads = threads;
    runtime->spin = spin;
    if (!nm_runtime_start_threads(runtime, cpus)) {
        free(runtime);
        return NULL;
    }
    return runtime;
}

static void release_scratch(NmRuntime *runtime) {
    if (runtime->scratch) unmap(runtime->scratch, runtime->scratch_bytes);
    runtime->scratch = NULL;
    runtime->scratch_bytes = 0;
}

bool nm_runtime_start_threads(NmRuntime *runtime, const NmCpu *cpus) {
    if (!runtime->pool) runtime->pool = pool_new(runtime->threads, cpus, runtime->spin);
    return runtime->pool != NULL;
}

void nm_runtime_end_threads(NmRuntime *runtime) {
    if (runtime->pool) pool_free(runtime->pool);
    runtime->pool = NULL;
    release_scratch(runtime);
}

void nm_runtime_free(NmRuntime *runtime) {
    nm_runtime_end_threads(runtime);
    free(runtime);
}

void nm_runtime_stop(NmRuntime *runtime) { atomic_store(&runtime->stopped, true); }

void nm_runtime_resume(NmRuntime *runtime) { atomic_store(&runtime->stopped, false); }

void nm_imagine(NmRuntime *runtime, NmImagination *imagination) {
    runtime->threads = imagination->threads;
    pool_imagine(runtime->pool, imagination);
}

void nm_set_reading(NmRuntime *runtime, NmReading reading) { runtime->reading = reading; }

NmReading nm_reading(const NmRuntime *runtime) { return runtime->reading; }

void nm_set_tile_rows(NmRuntime *runtime, NmType type, int rows) { runtime->tile_rows[type] = rows; }

int nm_tile_rows(const NmRuntime *runtime, NmType type) { return runtime->tile_rows[type]; }

size_t nm_scratch_bytes(const NmRuntime *runtime) { return runtime->scratch_bytes; }

uint8_t *shared_scratch(NmRuntime *runtime, size_t bytes) {
    if (runtime->scratch && bytes <= runtime->scratch_bytes) return runtime->scratch;
    release_scratch(runtime);
    /* An eighth more saves mapping again when the next step is only a little larger. */
    const size_t mapped_bytes = round_up(bytes + bytes / 8 + 1, HUGE_PAGE_BYTES);
    runtime->scratch = map_huge_pages(mapped_bytes);
    if (runtime->scratch) runtime->scratch_bytes = mapped_bytes;
    return runtime->scratch;
}
