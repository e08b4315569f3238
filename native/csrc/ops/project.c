/* Multiplies rows by a few dense matrices. The rows are cut into chunks, and a unit is one chunk times one panel. */
#include "ops/bundle.h"
#include "ops/ops.h"

enum { MAX_CHUNKS = NM_MAX_ROWS / BLOCK_CHUNK_ROWS };

typedef struct {
    const NmRuntime *runtime;
    const NmProject *op;
    int rows;
    int chunk_count;
    int panels; /* This counts the panels of all the matrices. */
    uint8_t *memory;
    size_t head_bytes; /* Each head has all the chunks of its own, so that no run spans two heads. */
    Operand chunks[MAX_CHUNKS];
} ProjectJob;

typedef struct {
    int chunk;
    int matrix;
    int panel;
} Unit;

static int first_row(const ProjectJob *job, int chunk) { return range_start(job->rows, job->chunk_count, chunk); }

/* In this task a unit is one row. */
static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const ProjectJob *job = argument;
    (void)scratch;
    int chunk = 0;
    for (int row = begin; row < end; row++) {
        while (row >= first_row(job, chunk + 1)) chunk++;
        const Operand *operand = &job->chunks[chunk];
        for (int head = 0; head < job->op->heads; head++) {
            const float *in = row_at(&job->op->in, row) + head * operand->blocks * NM_BLOCK;
            operand_fill(job->runtime, operand, job->memory + head * job->head_bytes, row - first_row(job, chunk), 0,
                         operand->blocks, in, NM_BLOCK);
        }
    }
}

static Unit unit_at(const ProjectJob *job, int number) {
    Unit unit = {.chunk = number / job->panels, .matrix = 0, .panel = number % job->panels};
    while (unit.panel >= panel_count(&job->op->matrices[unit.matrix])) {
        unit.panel -= panel_count(&job->op->matrices[unit.matrix]);
        unit.matrix++;
    }
    return unit;
}

/* `is_first` says that no earlier product has prefetched this unit's panel. */
static void multiply_unit(const ProjectJob *job, Unit unit, bool is_first, Bundle *bundle, float *tile) {
    const NmProject *op = job->op;
    const NmMatrix *matrix = &op->matrices[unit.matrix];
    Panel panel = panel_at(matrix, unit.panel);
    if (unit.panel + 1 == panel_count(matrix) && unit.matrix + 1 < op->count)
        panel.next = op->matrices[unit.matrix + 1].data;
    if (is_first) prefetch_start(&panel);
    const int head = op->heads > 1 ? unit.panel * op->heads / panel_count(matrix) : 0;
    bundle_multiply(bundle, &job->chunks[unit.chunk], job->memory + head * job->head_bytes, &panel, tile);
}

static void store_unit(const ProjectJob *job, Unit unit, float *tile) {
    const NmRows *out = &job->op->outs[unit.matrix];
    const int rows = job->chunks[unit.chunk].rows;
    float *corner = row_at(out, first_row(job, unit.chunk)) + unit.panel * NM_PANEL;
    add_bias(job->runtime, job->op->biases[unit.matrix], unit.panel, rows, tile);
    for (int row = 0; row < rows; row++)
        memcpy(corner + (size_t)row * out->stride, tile + row * NM_PANEL, NM_PANEL * sizeof(float));
}

/* Returns how many panels a thread reads side by side. */
static int ways_of(const ProjectJob *job) { return job->rows == 1 ? job->runtime->reading.streams : 1; }

static void multiply_task(const void *argument, int begin, int end, void *scratch) {
    const ProjectJob *job = argument;
    const int turns = divide_up(end - begin, ways_of(job));
    float (*tiles)[NM_PANEL] = scratch;
    Bundle bundle = {.runtime = job->runtime};
    for (int turn = 0; turn < turns; turn++) {
        Unit units[NM_MAX_STREAMS];
        int ways = 0;
        for (int number = begin + turn; number < end; number += turns) {
            units[ways] = unit_at(job, number);
            multiply_unit(job, units[ways], turn == 0, &bundle, tiles[ways]);
            ways++;
        }
        bundle_finish(&bundle);
        for (int way = 0; way < ways; way++) store_unit(job, units[way], tiles[way]);
    }
}

/* Lays out the chunks of one head, and counts their products. */
static void cut_chunks(ProjectJob *job, NmCounter *counter) {
    const NmProject *op = job->op;
    const int blocks = op->in.stride / NM_BLOCK / op->heads;
    job->chunk_count = divide_up(job->rows, chunk_rows(job->runtime));
    job->head_bytes = 0;
    for (int chunk = 0; chunk < job->chunk_count; chunk++) {
        Operand *operand = &job->chunks[chunk];
        *operand = (Operand){.rows = first_row(job, chunk + 1) - first_row(job, chunk), .blocks = blocks};
        for (int i = 0; i < op->count; i++) {
            operand_reserve(job->runtime, operand, format_for(job->runtime, op->matrices[i].type), &job->head_bytes);
            count_product(job->runtime, counter, &op->matrices[i], operand->rows);
        }
    }
}

NmStatus run_project(NmRuntime *runtime, const NmProject *op, NmCounter *counter) {
    ProjectJob job; /* An initialiser would also clear all the chunks, which take 20 KiB. */
    job.runtime = runtime;
    job.op = op;
    job.rows = *op->in.count;
    if (!job.rows) return NM_OK;
    cut_chunks(&job, counter);
    job.panels = 0;
    for (int i = 0; i < op->count; i++) {
        job.panels += panel_count(&op->matrices[i]);
        counter->weight_bytes += nm_matrix_bytes(&op->matrices[i]);
    }
    job.memory = shared_scratch(runtime, op->heads * job.head_bytes);
    if (!job.memory) return NM_NO_MEMORY;

    pool_run(runtime->pool, fill_task, &job, job.rows, ROW_GRAIN);
    const int grain = grain_for(runtime, job.panels, ways_of(&job));
    pool_run(runtime->pool, multiply_task, &job, job.chunk_count * job.panels, grain);
    return NM_OK;
}
