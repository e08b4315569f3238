/* Reads matrices from files into memory, a panel at a time, on every thread.
 *
 * Reading rather than mapping keeps the file out of the worker's memory, and turns a file that
 * shrinks into an error instead of a SIGBUS. */
#include "pack.h"
#include "quantise.h"
#include "runtime.h"
#include <errno.h>
#include <unistd.h>

typedef struct {
    const NmSource *sources;
    int panels; /* of the widest source */
    atomic_bool *failed;
} Job;

size_t nm_matrix_bytes(const NmMatrix *matrix) {
    return panel_count(matrix) * panel_bytes(matrix->type, block_count(matrix));
}

static bool read_fully(int file, uint8_t *out, size_t bytes, int64_t offset) {
    while (bytes) {
        ssize_t got = pread(file, out, bytes, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return false;
        out += got, offset += got, bytes -= got;
    }
    return true;
}

static bool load_panel(const NmSource *source, int index, uint8_t *scratch) {
    const NmMatrix *matrix = &source->matrix;
    int columns = smaller(NM_PANEL, matrix->columns - index * NM_PANEL);
    size_t stride = source->stride, bytes = (columns - 1) * stride + column_bytes(source->type, matrix->depth);
    int64_t offset = source->offset + (int64_t)index * NM_PANEL * stride;
    if (source->memory) memcpy(scratch, source->memory + offset, bytes);
    else if (!read_fully(source->file, scratch, bytes, offset)) return false;
    if (source->type != matrix->type) {
        uint8_t *blocks = scratch + NM_PANEL * stride;
        stride = column_bytes(matrix->type, matrix->depth);
        for (int c = 0; c < columns; c++)
            quantise(source->type, scratch + c * source->stride, matrix->depth, matrix->type, blocks + c * stride);
        scratch = blocks;
    }
    uint8_t *out = (uint8_t *)panel_at(matrix, index).data;
    if (!matrix->stride) pack(matrix->type, scratch, stride, columns, matrix->depth, out);
    else
        for (int c = 0; c < columns; c++)
            memcpy(out + c * matrix->stride, scratch + c * stride, column_bytes(matrix->type, matrix->depth));
    return true;
}

static void load_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    for (int unit = begin; unit < end; unit++) {
        const NmSource *source = &job->sources[unit / job->panels];
        if (unit % job->panels < panel_count(&source->matrix) && !load_panel(source, unit % job->panels, scratch))
            atomic_store(job->failed, true);
    }
}

NmStatus nm_load(NmRuntime *runtime, const NmSource *sources, int count) {
    atomic_bool failed = false;
    Job job = {sources, 0, &failed};
    if (atomic_load(&runtime->stopped)) return NM_STOPPED;
    for (int i = 0; i < count; i++) {
        size_t converted = column_bytes(sources[i].matrix.type, sources[i].matrix.depth);
        if (NM_PANEL * (sources[i].stride + converted) > THREAD_SCRATCH_BYTES) return NM_NO_MEMORY;
        job.panels = larger(job.panels, panel_count(&sources[i].matrix));
    }
    pool_run(runtime->pool, load_task, &job, count * job.panels, 1);
    return failed ? NM_READ_FAILED : NM_OK;
}
