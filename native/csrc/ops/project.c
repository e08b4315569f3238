/* Rows times a few dense matrices. A unit of work is one chunk of rows times one panel. */
#include "bundle.h"
#include "ops.h"

enum { MAX_CHUNKS = NM_MAX_ROWS / BLOCK_CHUNK_ROWS, FILL_GRAIN = 8 };

typedef struct {
    const NmRuntime *runtime;
    const NmProject *op;
    int rows, chunk_count, panels;
    uint8_t *memory;
    size_t head_bytes; /* Each head has all the chunks of its own, so that no run spans two heads. */
    Operand chunks[MAX_CHUNKS];
} Job;

static int first_row(const Job *job, int chunk) { return part_start(job->rows, job->chunk_count, chunk); }

static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int r = begin, c = 0; r < end; r++) {
        while (r >= first_row(job, c + 1)) c++;
        const Operand *chunk = &job->chunks[c];
        for (int head = 0; head < job->op->heads; head++)
            operand_fill(job->runtime, chunk, job->memory + head * job->head_bytes, r - first_row(job, c), 0,
                         chunk->blocks, row_at(&job->op->in, r) + head * chunk->blocks * NM_BLOCK, NM_BLOCK);
    }
}

typedef struct {
    int chunk, matrix, index;
} Unit;

static Unit unit_at(const Job *job, int number) {
    Unit unit = {number / job->panels, 0, number % job->panels};
    while (unit.index >= panel_count(&job->op->matrices[unit.matrix]))
        unit.index -= panel_count(&job->op->matrices[unit.matrix++]);
    return unit;
}

static void multiply_unit(const Job *job, Unit unit, bool is_first, Bundle *bundle, float *tile) {
    const NmMatrix *matrix = &job->op->matrices[unit.matrix];
    Panel panel = panel_at(matrix, unit.index);
    if (unit.index + 1 == panel_count(matrix) && unit.matrix + 1 < job->op->count) panel.next = matrix[1].data;
    if (is_first) prefetch_start(&panel);
    int head = job->op->heads > 1 ? unit.index * job->op->heads / panel_count(matrix) : 0;
    bundle_multiply(bundle, &job->chunks[unit.chunk], job->memory + head * job->head_bytes, &panel, tile);
}

static void store_unit(const Job *job, Unit unit, float *tile) {
    const NmRows *out = &job->op->outs[unit.matrix];
    const int rows = job->chunks[unit.chunk].rows;
    float *corner = row_at(out, first_row(job, unit.chunk)) + unit.index * NM_PANEL;
    add_bias(job->runtime, job->op->biases[unit.matrix], unit.index, rows, tile);
    for (int r = 0; r < rows; r++)
        memcpy(corner + (size_t)r * out->stride, tile + r * NM_PANEL, NM_PANEL * sizeof(float));
}

static int ways_of(const Job *job) { return job->rows == 1 ? job->runtime->reading.streams : 1; }

static void multiply_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const int length = divide_up(end - begin, ways_of(job));
    float (*tiles)[NM_PANEL] = scratch;
    Bundle bundle = {job->runtime, .count = 0};
    for (int turn = 0; turn < length; turn++) {
        Unit units[NM_MAX_STREAMS];
        int ways = 0;
        for (int number = begin + turn; number < end; number += length, ways++)
            multiply_unit(job, units[ways] = unit_at(job, number), !turn, &bundle, tiles[ways]);
        bundle_finish(&bundle);
        for (int way = 0; way < ways; way++) store_unit(job, units[way], tiles[way]);
    }
}

NmStatus project(NmRuntime *runtime, const NmProject *op, NmCounter *counter) {
    Job job;
    job.runtime = runtime, job.op = op, job.rows = *op->in.count, job.panels = 0;
    job.chunk_count = divide_up(job.rows, chunk_rows(runtime));
    if (!job.rows) return NM_OK;
    const int blocks = op->in.stride / NM_BLOCK / op->heads;
    job.head_bytes = 0;
    for (int c = 0; c < job.chunk_count; c++) {
        Operand *chunk = &job.chunks[c];
        *chunk = (Operand){.rows = first_row(&job, c + 1) - first_row(&job, c), .blocks = blocks};
        for (int m = 0; m < op->count; m++) {
            operand_reserve(runtime, chunk, format_for(runtime, op->matrices[m].type), &job.head_bytes);
            count_product(runtime, counter, &op->matrices[m], chunk->rows);
        }
    }
    for (int m = 0; m < op->count; m++) {
        job.panels += panel_count(&op->matrices[m]);
        counter->weight_bytes += nm_matrix_bytes(&op->matrices[m]);
    }
    if (!(job.memory = shared_scratch(runtime, op->heads * job.head_bytes))) return NM_NO_MEMORY;
    pool_run(runtime->pool, fill_task, &job, job.rows, FILL_GRAIN);
    pool_run(runtime->pool, multiply_task, &job, job.chunk_count * job.panels,
             grain_for(runtime, job.panels, ways_of(&job)));
    return NM_OK;
}
