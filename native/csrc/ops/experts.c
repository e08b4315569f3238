/* Routed experts, fused: group the rows by expert, then gate, up and SwiGLU, then down.
 *
 * Each row is prepared once, and the thread that takes a chunk gathers its rows into its own cache. In the last phase
 * a thread owns whole output columns, so the experts add up in a fixed order. */
#include "bundle.h"
#include "ops.h"
#include "slots.h"

enum { FILL_GRAIN = 8, SUM_GRAIN = 16 };

static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const Slots *job = argument;
    (void)scratch;
    for (int r = begin; r < end; r++)
        operand_fill(job->runtime, &job->row, job->rows + r * job->row_bytes, 0, 0, job->row.blocks,
                     row_at(&job->op->in, r), NM_BLOCK);
}

INLINE void gather_format(const Slots *job, const Chunk *chunk, Format format, uint8_t *scratch) {
    const size_t size = piece_bytes(format);
    const int pieces = piece_count(format, chunk->in.blocks);
    for (int r = 0; r < chunk->in.rows; r++) {
        const uint8_t *row = job->rows + job->slot_rows[chunk->first_slot + r] * job->row_bytes;
        const uint8_t *in = row + job->row.offsets[format];
        uint8_t *out = scratch + chunk->in.offsets[format] + r * size;
        for (int p = 0; p < pieces; p++) memcpy(out + p * chunk->in.rows * size, in + p * size, size);
    }
}

static void gather_rows(const Slots *job, const Chunk *chunk, uint8_t *scratch) {
    FOR_UNROLLED (Format format = 0; format < FORMATS; format++)
        if (has_format(&chunk->in, format)) gather_format(job, chunk, format, scratch);
}

/* How many panels of a chunk's hidden rows are rounded together. */
static int panels_in_piece(const Slots *job, const Chunk *chunk) {
    return piece_blocks(format_for(job->runtime, chunk->expert->down.type));
}

/* Where panel `index` of the gate goes, and becomes that panel of the hidden rows. A piece's tiles lie in a row. */
static float *gate_tile(const Slots *job, const Chunk *chunk, int index, uint8_t *scratch) {
    const size_t tile_floats = chunk->in.rows * NM_PANEL;
    const int panels = panels_in_piece(job, chunk);
    if (panels > 1 && job->shares_runs) return job->hidden_floats + chunk->first_float + index * tile_floats;
    return (float *)scratch + (1 + index % panels) * tile_floats;
}

/* Multiplies by one panel of gate and one of up. `is_first` says that this thread did not do the panel before. */
static void expand(const Slots *job, const Chunk *chunk, int index, bool is_first, Bundle *bundle, uint8_t *scratch) {
    const NmExpert *expert = chunk->expert;
    Panel gate = panel_at(&expert->gate, index);
    Panel up = panel_at(&expert->up, index);
    if (index + 1 == panel_count(&expert->gate) && chunk + 1 < job->chunks + job->chunk_count) {
        gate.next = chunk[1].expert->gate.data;
        up.next = chunk[1].expert->up.data;
    }
    if (!is_bundled(&chunk->in, &gate) || job->runtime->reading.streams == 1) {
        up.next = gate.next;
        gate.next = up.data;
    } else if (is_first) prefetch_start(&up);
    if (is_first) prefetch_start(&gate);
    if (is_first || index == 0) gather_rows(job, chunk, scratch);
    bundle_multiply(bundle, &chunk->in, scratch, &gate, gate_tile(job, chunk, index, scratch));
    bundle_multiply(bundle, &chunk->in, scratch, &up, (float *)scratch);
}

/* Applies SwiGLU to one panel. Whoever finishes the last panel of a piece rounds that piece for down. */
static void activate(const Slots *job, const Chunk *chunk, int index, uint8_t *scratch) {
    const int rows = chunk->in.rows;
    float *gates = gate_tile(job, chunk, index, scratch);
    float *ups = (float *)scratch;
    add_bias(job->runtime, chunk->expert->gate_bias, index, rows, gates);
    add_bias(job->runtime, chunk->expert->up_bias, index, rows, ups);
    job->runtime->kernels->swiglu(gates, ups, rows * NM_PANEL, job->op->clamp);

    const int piece_panels = panels_in_piece(job, chunk);
    const int first = index - index % piece_panels;
    const int panels = smaller(piece_panels, chunk->hidden.blocks - first);
    int finished = index - first + 1;
    if (panels > 1 && job->shares_runs)
        finished = atomic_fetch_add(&job->progress[chunk->first_run + first / RUN_BLOCKS].panels, 1) + 1;
    if (finished == panels)
        operand_fill_from_tiles(job->runtime, &chunk->hidden, job->memory, first, panels,
                                gate_tile(job, chunk, first, scratch));
}

/* How many panels of gate, each with its panel of up, a thread reads side by side. */
static int expand_ways(const Slots *job) {
    const bool has_single_rows = job->slot_count < 2 * job->chunk_count;
    return has_single_rows ? larger(1, job->runtime->reading.streams / 2) : 1;
}

/* A unit is one panel of the hidden rows. */
static void expand_panels_task(const void *argument, int begin, int end, void *scratch) {
    const Slots *job = argument;
    const int length = divide_up(end - begin, expand_ways(job));
    const Chunk *chunks[NM_MAX_STREAMS / 2];
    const Chunk *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {job->runtime, .count = 0};
    for (int turn = 0; turn < length; turn++) {
        for (int way = 0, unit = begin + turn; unit < end; way++, unit += length) {
            if (!turn) chunks[way] = job->chunks;
            while (chunks[way] < last && unit >= chunks[way][1].first_panel) chunks[way]++;
            expand(job, chunks[way], unit - chunks[way]->first_panel, !turn, &bundle,
                   (uint8_t *)scratch + way * job->scratch_bytes);
        }
        bundle_finish(&bundle);
        for (int way = 0, unit = begin + turn; unit < end; way++, unit += length)
            activate(job, chunks[way], unit - chunks[way]->first_panel, (uint8_t *)scratch + way * job->scratch_bytes);
    }
}

/* A unit is one run of the hidden rows. */
static void expand_runs_task(const void *argument, int begin, int end, void *scratch) {
    const Slots *job = argument;
    const Chunk *chunk = job->chunks;
    const Chunk *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {job->runtime, .count = 0};
    for (int unit = begin; unit < end; unit++) {
        while (chunk < last && unit >= chunk[1].first_run) chunk++;
        const int first = (unit - chunk->first_run) * RUN_BLOCKS;
        for (int index = first; index < smaller(first + RUN_BLOCKS, chunk->hidden.blocks); index++) {
            expand(job, chunk, index, unit == begin && index == first, &bundle, scratch);
            bundle_finish(&bundle);
            activate(job, chunk, index, scratch);
        }
    }
}

static float *kept_tile(const Slots *job, const Chunk *chunk, int index) {
    return job->kept_tiles + (size_t)chunk->first_slot * job->op->out.stride + index * chunk->in.rows * NM_PANEL;
}

/* A unit is one panel of down. */
static void contract_task(const void *argument, int begin, int end, void *scratch) {
    const Slots *job = argument;
    const int panels = job->op->out.stride / NM_PANEL, length = divide_up(end - begin, job->runtime->reading.streams);
    Bundle bundle = {job->runtime, .count = 0};
    (void)scratch;
    for (int turn = 0; turn < length; turn++, bundle_finish(&bundle))
        for (int unit = begin + turn; unit < end; unit += length) {
            const Chunk *chunk = &job->chunks[unit / panels];
            Panel down = panel_at(&chunk->expert->down, unit % panels);
            if ((unit + 1) % panels == 0 && unit + 1 < job->chunk_count * panels)
                down.next = chunk[1].expert->down.data;
            if (!turn) prefetch_start(&down);
            bundle_multiply(&bundle, &chunk->hidden, job->memory, &down, kept_tile(job, chunk, unit % panels));
        }
}

/* A unit is one panel of output columns, over every chunk. It computes the tiles that were not kept. */
static void sum_task(const void *argument, int begin, int end, void *scratch) {
    const Slots *job = argument;
    const NmRows *out = &job->op->out;
    const Chunk *last = job->chunks + job->chunk_count - 1;
    for (int r = 0; r < *out->count; r++)
        memset(row_at(out, r) + begin * NM_PANEL, 0, (end - begin) * NM_PANEL * sizeof(float));
    for (const Chunk *chunk = job->chunks; chunk <= last; chunk++)
        for (int index = begin; index < end; index++) {
            float *tile = job->kept_tiles ? kept_tile(job, chunk, index) : scratch;
            if (!job->kept_tiles) {
                Panel down = panel_at(&chunk->expert->down, index);
                if (index + 1 == end && chunk < last) down.next = panel_at(&chunk[1].expert->down, begin).data;
                for (int slot = chunk->first_slot; slot < chunk->first_slot + chunk->in.rows; slot++)
                    for (int i = 0; i < NM_PANEL; i += CACHE_LINE / sizeof(float))
                        __builtin_prefetch(row_at(out, job->slot_rows[slot]) + index * NM_PANEL + i, 1, 2);
                operand_multiply(job->runtime, &chunk->hidden, job->memory, &down, tile);
            }
            add_bias(job->runtime, chunk->expert->down_bias, index, chunk->in.rows, tile);
            job->runtime->kernels->scatter(tile, chunk->in.rows, job->slot_rows + chunk->first_slot,
                                           job->slot_weights + chunk->first_slot, out->data + index * NM_PANEL,
                                           out->stride);
        }
}

static void count_work(const Slots *job, NmCounter *counter) {
    for (const Chunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++) {
        const NmMatrix *matrices[] = {&chunk->expert->gate, &chunk->expert->up, &chunk->expert->down};
        for (int m = 0; m < 3; m++) {
            count_product(job->runtime, counter, matrices[m], chunk->in.rows);
            if (chunk == job->chunks || chunk->expert != chunk[-1].expert)
                counter->weight_bytes += nm_matrix_bytes(matrices[m]);
        }
    }
}

NmStatus run_experts(NmRuntime *runtime, const NmExperts *op, NmCounter *counter) {
    Slots job;
    if (!group_by_expert(runtime, op, &job)) return NM_NO_MEMORY;
    if (expand_ways(&job) * job.scratch_bytes > THREAD_SCRATCH_BYTES) return NM_NO_MEMORY;
    pool_run(runtime->pool, fill_task, &job, *op->in.count, FILL_GRAIN);
    if (job.shares_runs)
        pool_run(runtime->pool, expand_panels_task, &job, job.panel_count,
                 grain_for(runtime, job.panel_count, expand_ways(&job)));
    else pool_run(runtime->pool, expand_runs_task, &job, job.run_count, 1);
    const int panels = op->out.stride / NM_PANEL;
    if (job.kept_tiles)
        pool_run(runtime->pool, contract_task, &job, job.chunk_count * panels,
                 grain_for(runtime, job.chunk_count * panels, runtime->reading.streams));
    pool_run(runtime->pool, sum_task, &job, panels, job.kept_tiles ? SUM_GRAIN : 1);
    count_work(&job, counter);
    return NM_OK;
}
