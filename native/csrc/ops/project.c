/* Multiplies rows by a few dense matrices. The rows are cut into chunks, and a unit is one chunk times one panel.
 *
 * Matrices with few panels are also cut by depth, into slices whose products are added in order. The slices follow from
 * the matrices alone, so a result is the same whether one thread adds them up or each is a unit of its own. */
#include "ops/bundle.h"
#include "ops/ops.h"

enum { MAX_CHUNKS = NM_MAX_ROWS / BLOCK_CHUNK_ROWS };
enum { UNITS_PER_THREAD = 4 };

/* A router has only a few panels of floats. Quantised kernels need a longer depth to get up to speed. */
enum { FLOAT_SLICED_PANELS = 32, FLOAT_SLICE_BLOCKS = 4 };
enum { SLICED_PANELS = 64, SLICE_BLOCKS = 64 };

/* Where there are too few units, chunks shrink this far. Floats need no unpacking that more rows would repay. */
enum { LEAST_FLOAT_CHUNK_ROWS = 8, LEAST_CHUNK_ROWS = 32 };

typedef struct {
    const NmRuntime *runtime;
    const NmProject *op;
    int rows;
    int chunk_count;
    int panels; /* This counts the panels of all the matrices. */
    int slice_blocks;
    int slices;
    float *slice_tiles; /* If each slice is a unit, their tiles wait here for the sum. There is then only one chunk. */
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

/* `is_first` says that no earlier product has prefetched these weights. */
static void multiply_slice(const ProjectJob *job, Unit unit, int slice, bool is_first, Bundle *bundle, float *tile) {
    const NmProject *op = job->op;
    const NmMatrix *matrix = &op->matrices[unit.matrix];
    const Operand *operand = &job->chunks[unit.chunk];
    const int head = op->heads > 1 ? unit.panel * op->heads / panel_count(matrix) : 0;
    const uint8_t *memory = job->memory + head * job->head_bytes;
    Panel panel = panel_at(matrix, unit.panel);
    if (unit.panel + 1 == panel_count(matrix) && unit.matrix + 1 < op->count)
        panel.next = op->matrices[unit.matrix + 1].data;
    if (job->slices > 1) {
        const int first_block = slice * job->slice_blocks;
        const Format format = format_for(job->runtime, panel.type);
        memory += (size_t)piece_count(format, first_block) * operand->rows * piece_bytes(format);
        panel = some_blocks_of(panel, first_block, job->slice_blocks);
    }
    if (is_first) prefetch_start(&panel);
    bundle_multiply(bundle, operand, memory, &panel, tile);
}

/* An output may be some columns of wider rows, so nothing is written beyond the matrix's last column. */
static void store_unit(const ProjectJob *job, Unit unit, float *tile) {
    const NmRows *out = &job->op->outs[unit.matrix];
    const int rows = job->chunks[unit.chunk].rows;
    const int columns = job->op->matrices[unit.matrix].columns - unit.panel * NM_PANEL;
    float *corner = row_at(out, first_row(job, unit.chunk)) + unit.panel * NM_PANEL;
    add_bias(job->runtime, job->op->biases[unit.matrix], unit.panel, rows, tile);
    store_tile(job->runtime, tile, rows, smaller(columns, NM_PANEL), out, corner);
}

static void add_tile(const ProjectJob *job, Unit unit, const float *addend, float *total) {
    job->runtime->kernels->add_scaled(addend, 1, job->chunks[unit.chunk].rows * NM_PANEL, total);
}

/* Returns how many panels a thread reads side by side. */
static int ways_of(const ProjectJob *job) { return job->rows == 1 ? job->runtime->reading.streams : 1; }

/* A unit is all the slices of one panel. */
static void multiply_task(const void *argument, int begin, int end, void *scratch) {
    const ProjectJob *job = argument;
    const int turns = divide_up(end - begin, ways_of(job));
    float (*totals)[NM_PANEL] = scratch;
    float (*addends)[NM_PANEL] = totals + larger(NM_MAX_STREAMS, divide_up(job->rows, job->chunk_count));
    Bundle bundle = {.runtime = job->runtime};
    for (int turn = 0; turn < turns; turn++) {
        Unit units[NM_MAX_STREAMS];
        int ways = 0;
        for (int number = begin + turn; number < end; number += turns) units[ways++] = unit_at(job, number);
        for (int way = 0; way < ways; way++) multiply_slice(job, units[way], 0, turn == 0, &bundle, totals[way]);
        bundle_finish(&bundle);
        for (int slice = 1; slice < job->slices; slice++) {
            for (int way = 0; way < ways; way++) multiply_slice(job, units[way], slice, false, &bundle, addends[way]);
            bundle_finish(&bundle);
            for (int way = 0; way < ways; way++) add_tile(job, units[way], addends[way], totals[way]);
        }
        for (int way = 0; way < ways; way++) store_unit(job, units[way], totals[way]);
    }
}

static float *slice_tile(const ProjectJob *job, int number) {
    return job->slice_tiles + (size_t)number * job->rows * NM_PANEL;
}

/* A unit is one slice of one panel. */
static void slice_task(const void *argument, int begin, int end, void *scratch) {
    const ProjectJob *job = argument;
    (void)scratch;
    Bundle bundle = {.runtime = job->runtime};
    for (int number = begin; number < end; number++) {
        const Unit unit = unit_at(job, number / job->slices);
        multiply_slice(job, unit, number % job->slices, number == begin, &bundle, slice_tile(job, number));
        bundle_finish(&bundle);
    }
}

static Needs slices_of_panel(const void *argument, int panel) {
    const ProjectJob *job = argument;
    return (Needs){.first = panel * job->slices, .count = job->slices, .stride = 1};
}

/* A unit is one panel. */
static void sum_task(const void *argument, int begin, int end, void *scratch) {
    const ProjectJob *job = argument;
    (void)scratch;
    for (int panel = begin; panel < end; panel++) {
        const Unit unit = unit_at(job, panel);
        float *total = slice_tile(job, panel * job->slices);
        for (int slice = 1; slice < job->slices; slice++)
            add_tile(job, unit, slice_tile(job, panel * job->slices + slice), total);
        store_unit(job, unit, total);
    }
}

static int panels_of(const NmProject *op) {
    int panels = 0;
    for (int i = 0; i < op->count; i++) panels += panel_count(&op->matrices[i]);
    return panels;
}

static bool has_only_floats(const NmProject *op) {
    for (int i = 0; i < op->count; i++)
        if (!is_float(op->matrices[i].type)) return false;
    return true;
}

static int slice_blocks_of(const NmProject *op, int panels) {
    const int whole = block_count(&op->matrices[0]);
    if (op->heads > 1 || panels > SLICED_PANELS) return whole;
    return panels <= FLOAT_SLICED_PANELS && has_only_floats(op) ? FLOAT_SLICE_BLOCKS : SLICE_BLOCKS;
}

static int count_chunks(const ProjectJob *job) {
    const int needed = divide_up(job->rows, chunk_rows(job->runtime));
    const int wanted = divide_up(UNITS_PER_THREAD * job->runtime->threads, job->panels);
    const int least_rows = has_only_floats(job->op) ? LEAST_FLOAT_CHUNK_ROWS : LEAST_CHUNK_ROWS;
    return larger(needed, smaller(smaller(wanted, MAX_CHUNKS), job->rows / least_rows));
}

/* Lays out the chunks of one head, and counts their products. */
static void cut_chunks(ProjectJob *job, NmCounter *counter) {
    const NmProject *op = job->op;
    const int blocks = op->in.stride / NM_BLOCK / op->heads;
    job->chunk_count = count_chunks(job);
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

static void multiply(const ProjectJob *job) {
    const NmRuntime *runtime = job->runtime;
    if (!job->slice_tiles) {
        const int grain = grain_for(runtime, job->panels, ways_of(job));
        pool_run(runtime->pool, multiply_task, job, job->chunk_count * job->panels, grain);
        return;
    }
    Phase phases[] = {
        {.task = slice_task, .argument = job, .units = job->panels * job->slices, .grain = 1},
        {.task = sum_task, .argument = job, .units = job->panels, .grain = 1, .needs = slices_of_panel},
    };
    pool_run_phases(runtime->pool, phases, 2);
}

NmStatus run_project(NmRuntime *runtime, const NmProject *op, NmCounter *counter) {
    ProjectJob job; /* An initialiser would also clear all the chunks, which take 20 KiB. */
    job.runtime = runtime;
    job.op = op;
    job.rows = *op->in.count;
    if (!job.rows) return NM_OK;
    job.panels = panels_of(op);
    job.slice_blocks = slice_blocks_of(op, job.panels);
    job.slices = divide_up(block_count(&op->matrices[0]), job.slice_blocks);
    cut_chunks(&job, counter);
    for (int i = 0; i < op->count; i++) counter->weight_bytes += nm_matrix_bytes(&op->matrices[i]);

    const bool divides_slices =
        job.slices > 1 && job.chunk_count == 1 && job.panels < UNITS_PER_THREAD * runtime->threads;
    const size_t tile_bytes = divides_slices ? job.rows * NM_PANEL * sizeof(float) : 0;
    size_t bytes = op->heads * job.head_bytes;
    const size_t slice_tiles = reserve(&bytes, job.panels * job.slices * tile_bytes);
    job.memory = shared_scratch(runtime, bytes);
    if (!job.memory) return NM_NO_MEMORY;
    job.slice_tiles = divides_slices ? (float *)(job.memory + slice_tiles) : NULL;

    pool_run(runtime->pool, fill_task, &job, job.rows, ROW_GRAIN);
    multiply(&job);
    return NM_OK;
}

/* A worker places an operation's matrices one after the other. Where it has not, a wrong prefetch does no harm. */
Upcoming upcoming_weights(const NmProject *op) {
    const NmMatrix *first = &op->matrices[0];
    if (*op->in.count > ROW_GRAIN) return (Upcoming){0}; /* With more rows, memory is not the bound. */
    const int panels = panels_of(op);
    const int slice_blocks = smaller(slice_blocks_of(op, panels), block_count(first));
    const int slices = divide_up(block_count(first), slice_blocks);
    return (Upcoming){first->data, panel_bytes(first->type, block_count(first)) / slices, panels * slices};
}
