/* Reads matrices from files into memory, a panel at a time, on every thread.
 *
 * Reading rather than mapping keeps the file out of the worker's memory, and turns a file that shrinks into an error
 * instead of a SIGBUS. */
#include "kernels/pack.h"
#include "kernels/quantise.h"
#include "platform/platform.h"
#include "runtime/runtime.h"

typedef struct {
    const NmSource *sources;
    int panels; /* The widest source has this many. */
    atomic_bool *failed;
} LoadJob;

size_t nm_matrix_bytes(const NmMatrix *matrix) {
    return panel_count(matrix) * panel_bytes(matrix->type, block_count(matrix));
}

static bool read_columns(const NmSource *source, int first_column, int columns, uint8_t *out) {
    const int64_t offset = source->offset + first_column * source->stride;
    const size_t bytes = (columns - 1) * source->stride + column_bytes(source->type, source->matrix.depth);
    if (!source->memory) return read_file_at(source->file, offset, bytes, out);
    memcpy(out, source->memory + offset, bytes);
    return true;
}

/* The columns are in the file's layout, `stride` bytes apart, and already have the matrix's type. */
static void store_panel(const NmMatrix *matrix, int index, const uint8_t *in, size_t stride, int columns) {
    uint8_t *out = (uint8_t *)panel_at(matrix, index).data;
    if (!matrix->stride) {
        pack(matrix->type, in, stride, columns, matrix->depth, out);
        return;
    }
    for (int column = 0; column < columns; column++)
        memcpy(out + column * matrix->stride, in + column * stride, column_bytes(matrix->type, matrix->depth));
}

static bool load_panel(const NmSource *source, int index, uint8_t *scratch) {
    const NmMatrix *matrix = &source->matrix;
    const int columns = smaller(NM_PANEL, matrix->columns - index * NM_PANEL);
    if (!read_columns(source, index * NM_PANEL, columns, scratch)) return false;
    if (source->type == matrix->type) {
        store_panel(matrix, index, scratch, source->stride, columns);
        return true;
    }
    uint8_t *converted = scratch + NM_PANEL * source->stride;
    const size_t converted_stride = column_bytes(matrix->type, matrix->depth);
    for (int column = 0; column < columns; column++)
        quantise(source->type, scratch + column * source->stride, matrix->depth, matrix->type,
                 converted + column * converted_stride);
    store_panel(matrix, index, converted, converted_stride, columns);
    return true;
}

/* A unit is one panel of one source. A narrow source leaves its last units empty. */
static void load_task(const void *argument, int begin, int end, void *scratch) {
    const LoadJob *job = argument;
    for (int unit = begin; unit < end; unit++) {
        const NmSource *source = &job->sources[unit / job->panels];
        const int index = unit % job->panels;
        if (index >= panel_count(&source->matrix)) continue;
        if (!load_panel(source, index, scratch)) atomic_store(job->failed, true);
    }
}

NmStatus nm_load(NmRuntime *runtime, const NmSource *sources, int count) {
    if (atomic_load(&runtime->stopped)) return NM_STOPPED;
    atomic_bool failed = false;
    LoadJob job = {.sources = sources, .failed = &failed};
    for (int i = 0; i < count; i++) {
        const NmMatrix *matrix = &sources[i].matrix;
        const size_t converted_stride = column_bytes(matrix->type, matrix->depth);
        if (NM_PANEL * (sources[i].stride + converted_stride) > THREAD_SCRATCH_BYTES) return NM_NO_MEMORY;
        job.panels = larger(job.panels, panel_count(matrix));
    }
    pool_run(runtime->pool, load_task, &job, count * job.panels, 1);
    return failed ? NM_READ_FAILED : NM_OK;
}
