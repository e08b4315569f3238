/* Rows times a few dense matrices. A unit of work is one chunk of rows times one panel. */
#include "operand.h"
#include "ops.h"

enum { MAX_CHUNKS = NM_MAX_ROWS / VECTOR_CHUNK_ROWS, FILL_GRAIN = 8 };

typedef struct {
    const NmRuntime *runtime;
    const NmProject *op;
    int rows, chunk_count, panels;
    uint8_t *memory;
    Operand chunks[MAX_CHUNKS];
} Job;

static int first_row(const Job *job, int chunk) { return part_start(job->rows, job->chunk_count, chunk); }

static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int r = begin, c = 0; r < end; r++) {
        while (r >= first_row(job, c + 1)) c++;
        const Operand *chunk = &job->chunks[c];
        operand_fill(job->runtime, chunk, job->memory, r - first_row(job, c), 0, chunk->blocks,
                     row_at(&job->op->in, r));
    }
}

static void multiply_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    float *tile = scratch;
    for (int unit = begin; unit < end; unit++) {
        int c = unit / job->panels, index = unit % job->panels, m = 0;
        for (; index >= panel_count(&job->op->matrices[m]); m++) index -= panel_count(&job->op->matrices[m]);
        Panel panel = panel_at(&job->op->matrices[m], index);
        if (index + 1 == panel_count(&job->op->matrices[m]) && m + 1 < job->op->count)
            panel.next = job->op->matrices[m + 1].data;
        if (unit == begin) prefetch_start(&panel);
        int run = job->op->runs > 1 ? index * job->op->runs / panel_count(&job->op->matrices[m]) : 0;
        Operand in = operand_from(&job->chunks[c], run * panel.blocks);
        operand_multiply(job->runtime, &in, job->memory, &panel, tile, false);
        add_bias(job->runtime, job->op->biases[m], index, in.rows, tile);
        const NmRows *out = &job->op->outs[m];
        float *corner = row_at(out, first_row(job, c)) + index * NM_PANEL;
        for (int r = 0; r < job->chunks[c].rows; r++)
            memcpy(corner + (size_t)r * out->stride, tile + r * NM_PANEL, NM_PANEL * sizeof(float));
    }
}

NmStatus project(NmRuntime *runtime, const NmProject *op, NmCounter *counter) {
    Job job;
    job.runtime = runtime, job.op = op, job.rows = *op->in.count, job.panels = 0;
    job.chunk_count = divide_up(job.rows, chunk_rows(runtime));
    if (!job.rows) return NM_OK;
    size_t bytes = 0;
    for (int c = 0; c < job.chunk_count; c++) {
        Operand *chunk = &job.chunks[c];
        *chunk = (Operand){.rows = first_row(&job, c + 1) - first_row(&job, c), .blocks = op->in.stride / NM_BLOCK};
        for (int m = 0; m < op->count; m++) {
            operand_reserve(runtime, chunk, op->matrices[m].type, &bytes);
            count_product(runtime, counter, &op->matrices[m], chunk->rows);
        }
    }
    for (int m = 0; m < op->count; m++) {
        job.panels += panel_count(&op->matrices[m]);
        counter->weight_bytes += nm_matrix_bytes(&op->matrices[m]);
    }
    if (!(job.memory = shared_scratch(runtime, bytes))) return NM_NO_MEMORY;
    pool_run(runtime->pool, fill_task, &job, job.rows, FILL_GRAIN);
    pool_run(runtime->pool, multiply_task, &job, job.chunk_count * job.panels, 1);
    return NM_OK;
}
