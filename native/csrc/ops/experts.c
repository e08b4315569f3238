/* Routed experts as one operation. The rows are grouped by expert, go through gate, up and the activation, and then
 * down.
 *
 * Each row is prepared once, and the thread that takes a chunk gathers its rows into its own cache. In the last phase
 * a thread owns whole output columns, so the experts add up in a fixed order. */
#include "ops/bundle.h"
#include "ops/dispatch.h"
#include "ops/expert_store.h"
#include "ops/ops.h"

enum { MOST_SUM_GRAIN = 16, GATE_PIECES_PER_THREAD = 12 };

enum { TOTALS_BYTES = 1 << 20 }; /* The sums that a thread adds to should stay in L2. */

/* Each piece of the sum reads all the hidden rows, which this many panels repay. */
enum { LONG_SUM_GRAIN = 4 };

/* A unit is one row of the input. */
static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const Dispatch *job = argument;
    (void)scratch;
    for (int row = begin; row < end; row++)
        operand_fill(job->runtime, &job->row, job->rows + row * job->row_bytes, 0, 0, job->row.blocks,
                     row_at(&job->op->in, row), NM_BLOCK);
}

static const uint8_t *prepared_row(const Dispatch *job, int visit) {
    return job->rows + job->visit_rows[visit] * job->row_bytes;
}

INLINE void gather_format(const Dispatch *job, const Chunk *chunk, Format format, uint8_t *scratch) {
    const size_t size = piece_bytes(format);
    const int pieces = piece_count(format, chunk->in.blocks);
    for (int row = 0; row < chunk->in.rows; row++) {
        const uint8_t *in = prepared_row(job, chunk->first_visit + row) + job->row.offsets[format];
        uint8_t *out = scratch + chunk->in.offsets[format] + row * size;
        job->runtime->kernels->copy_rows(in, size, pieces, size, out, chunk->in.rows * size);
    }
}

static void gather_rows(const Dispatch *job, const Chunk *chunk, uint8_t *scratch) {
    FOR_UNROLLED (Format format = 0; format < FORMATS; format++)
        if (has_format(&chunk->in, format)) gather_format(job, chunk, format, scratch);
}

/* Returns how many panels of a chunk's hidden rows are rounded together. */
static int panels_in_piece(const Dispatch *job, const Chunk *chunk) {
    return piece_blocks(format_for(job->runtime, chunk->expert->down.type));
}

/* Returns the tile for panel `index` of the gate, which then becomes that panel of the hidden rows. The tiles of one
 * piece follow each other. */
static float *gate_tile(const Dispatch *job, const Chunk *chunk, int index, uint8_t *scratch) {
    const size_t tile_floats = chunk->in.rows * NM_PANEL;
    const int panels = panels_in_piece(job, chunk);
    if (panels > 1 && job->divides_runs) return job->hidden_floats + chunk->first_float + index * tile_floats;
    return (float *)scratch + (1 + index % panels) * tile_floats;
}

/* Multiplies by one panel of gate and one of up. `is_first` says that this thread did not do the panel before. */
static void multiply_gate_and_up(const Dispatch *job, const Chunk *chunk, int index, bool is_first, Bundle *bundle,
                                 uint8_t *scratch) {
    const NmExpert *expert = chunk->expert;
    Panel gate = panel_at(&expert->gate, index);
    Panel up = has_up(job->op) ? panel_at(&expert->up, index) : (Panel){0};
    if (index + 1 == panel_count(&expert->gate) && chunk + 1 < job->chunks + job->chunk_count) {
        gate.next = chunk[1].expert->gate.data;
        up.next = chunk[1].expert->up.data;
    }
    const bool is_gate_bundled = is_bundled(job->runtime, &chunk->in, &gate);
    const bool is_single_stream = !is_gate_bundled || job->runtime->reading.streams == 1;
    if (up.data && is_single_stream) {
        /* Each panel of up then comes between two panels of gate. */
        up.next = gate.next;
        gate.next = up.data;
    } else if (up.data && is_first) {
        prefetch_start(&up);
    }
    if (is_first) prefetch_start(&gate);

    /* A single row is an operand as it was prepared. Tiles would read beyond its end. */
    const bool is_in_place = is_gate_bundled && (!up.data || is_bundled(job->runtime, &chunk->in, &up));
    if (!is_in_place && (is_first || index == 0)) gather_rows(job, chunk, scratch);
    const Operand *operand = is_in_place ? &job->row : &chunk->in;
    const uint8_t *memory = is_in_place ? prepared_row(job, chunk->first_visit) : scratch;
    bundle_multiply(bundle, operand, memory, &gate, gate_tile(job, chunk, index, scratch));
    if (up.data) bundle_multiply(bundle, operand, memory, &up, (float *)scratch);
}

/* Applies the activation to one panel. Whoever finishes the last panel of a piece rounds that piece for down. */
static void activate(const Dispatch *job, const Chunk *chunk, int index, uint8_t *scratch) {
    const int rows = chunk->in.rows;
    float *gates = gate_tile(job, chunk, index, scratch);
    float *ups = (float *)scratch;
    add_bias(job->runtime, chunk->expert->gate_bias, index, rows, gates);
    add_bias(job->runtime, chunk->expert->up_bias, index, rows, ups);
    job->runtime->kernels->activate(gates, ups, rows * NM_PANEL, &job->op->activation);

    const int piece_panels = panels_in_piece(job, chunk);
    const int first = index - index % piece_panels;
    const int panels = smaller(piece_panels, chunk->hidden.blocks - first);
    int finished = index - first + 1;
    if (panels > 1 && job->divides_runs)
        finished = atomic_fetch_add(&job->progress[chunk->first_run + first / RUN_BLOCKS].panels, 1) + 1;
    if (finished == panels)
        operand_fill_from_tiles(job->runtime, &chunk->hidden, job->memory, first, panels,
                                gate_tile(job, chunk, first, scratch));
}

static bool has_single_rows(const Dispatch *job) { return job->visit_count < 2 * job->chunk_count; }

/* Returns how many panels of gate, each with its panel of up, a thread reads side by side. */
static int gate_and_up_ways(const Dispatch *job) {
    return has_single_rows(job) ? larger(1, job->runtime->reading.streams / (1 + has_up(job->op))) : 1;
}

static const Chunk *chunk_of_panel(const Dispatch *job, int panel) {
    const Chunk *chunk = job->chunks;
    for (int count = job->chunk_count; count > 1; count -= count / 2)
        if (chunk[count / 2].first_panel <= panel) chunk += count / 2;
    return chunk;
}

/* A unit is one panel of the hidden rows. */
static void gate_and_up_panels_task(const void *argument, int begin, int end, void *scratch) {
    const Dispatch *job = argument;
    const int turns = divide_up(end - begin, gate_and_up_ways(job));
    const Chunk *chunks[NM_MAX_STREAMS];
    const Chunk *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {.runtime = job->runtime};
    for (int turn = 0; turn < turns; turn++) {
        int panels[NM_MAX_STREAMS];
        int ways = 0;
        for (int unit = begin + turn; unit < end; unit += turns) {
            const Chunk *chunk = turn == 0 ? chunk_of_panel(job, unit) : chunks[ways];
            while (chunk < last && unit >= chunk[1].first_panel) chunk++;
            chunks[ways] = chunk;
            panels[ways] = unit - chunk->first_panel;
            if (!chunk->is_skipped)
                multiply_gate_and_up(job, chunk, panels[ways], turn == 0, &bundle,
                                     (uint8_t *)scratch + ways * job->scratch_bytes);
            ways++;
        }
        bundle_finish(&bundle);
        for (int way = 0; way < ways; way++)
            if (!chunks[way]->is_skipped)
                activate(job, chunks[way], panels[way], (uint8_t *)scratch + way * job->scratch_bytes);
    }
}

/* A unit is one run of the hidden rows. */
static void gate_and_up_runs_task(const void *argument, int begin, int end, void *scratch) {
    const Dispatch *job = argument;
    const Chunk *chunk = job->chunks;
    const Chunk *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {.runtime = job->runtime};
    for (int unit = begin; unit < end; unit++) {
        while (chunk < last && unit >= chunk[1].first_run) chunk++;
        if (chunk->is_skipped) continue;
        const int first = (unit - chunk->first_run) * RUN_BLOCKS;
        for (int index = first; index < smaller(first + RUN_BLOCKS, chunk->hidden.blocks); index++) {
            multiply_gate_and_up(job, chunk, index, unit == begin && index == first, &bundle, scratch);
            bundle_finish(&bundle);
            activate(job, chunk, index, scratch);
        }
    }
}

static float *kept_tile(const Dispatch *job, const Chunk *chunk, int index) {
    return job->kept_tiles + (size_t)chunk->first_visit * job->op->out.stride + index * chunk->in.rows * NM_PANEL;
}

/* A unit is one panel of down. */
static void down_task(const void *argument, int begin, int end, void *scratch) {
    const Dispatch *job = argument;
    (void)scratch;
    const int panels = job->op->out.stride / NM_PANEL;
    const int turns = divide_up(end - begin, job->runtime->reading.streams);
    const Chunk *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {.runtime = job->runtime};
    for (int turn = 0; turn < turns; turn++) {
        for (int unit = begin + turn; unit < end; unit += turns) {
            const Chunk *chunk = &job->chunks[unit / panels];
            const int index = unit % panels;
            Panel down = panel_at(&chunk->expert->down, index);
            if (index + 1 == panels && chunk < last) down.next = chunk[1].expert->down.data;
            if (turn == 0) prefetch_start(&down);
            bundle_multiply(&bundle, &chunk->hidden, job->memory, &down, kept_tile(job, chunk, index));
        }
        bundle_finish(&bundle);
    }
}

static Needs hidden_rows_for_down(const void *argument, int unit) {
    const Dispatch *job = argument;
    const Chunk *chunk = &job->chunks[unit / (job->op->out.stride / NM_PANEL)];
    return (Needs){.first = chunk->first_panel, .count = panel_count(&chunk->expert->gate), .stride = 1};
}

static void prefetch_down(const void *argument, int unit) {
    const Dispatch *job = argument;
    const int panels = job->op->out.stride / NM_PANEL;
    const Panel down = panel_at(&job->chunks[unit / panels].expert->down, unit % panels);
    prefetch_start(&down);
}

static Needs tiles_for_sum(const void *argument, int panel) {
    const Dispatch *job = argument;
    return (Needs){.first = panel, .count = job->chunk_count, .stride = job->op->out.stride / NM_PANEL};
}

/* Lets a product fetch share number `share` of a later chunk's hidden rows, which other threads may have written. */
static void fetch_hidden_rows(const Dispatch *job, const Chunk *chunk, int share, int shares, Panel *panel) {
    const Format format = format_for(job->runtime, chunk->expert->down.type);
    const size_t bytes = chunk->hidden.rows * piece_count(format, chunk->hidden.blocks) * piece_bytes(format);
    panel->other_bytes = bytes / shares;
    panel->other = job->memory + chunk->hidden.offsets[format] + share * panel->other_bytes;
}

/* Adds up the panels [begin, end) of every chunk, in a tile for each that has all the step's rows. In the output
 * itself, the rows of a panel would fall into a few sets of the cache. Down's tiles are computed unless they were kept.
 */
static void sum_panels(const Dispatch *job, int begin, int end, float *scratch) {
    const Kernels *kernels = job->runtime->kernels;
    const NmRows *out = &job->op->out;
    const Chunk *last = job->chunks + job->chunk_count - 1;
    float (*totals)[*out->count][NM_PANEL] = (void *)(scratch + chunk_rows(job->runtime) * NM_PANEL);
    memset(totals, 0, (end - begin) * sizeof *totals);
    for (const Chunk *chunk = job->chunks; chunk <= last; chunk++)
        for (int index = begin; index < end; index++) {
            float *tile = job->kept_tiles ? kept_tile(job, chunk, index) : scratch;
            if (!job->kept_tiles) {
                Panel down = panel_at(&chunk->expert->down, index);
                if (index + 1 == end && chunk < last) down.next = panel_at(&chunk[1].expert->down, begin).data;
                if (chunk < last) fetch_hidden_rows(job, chunk + 1, index - begin, end - begin, &down);
                operand_multiply(job->runtime, &chunk->hidden, job->memory, &down, tile);
            }
            add_bias(job->runtime, chunk->expert->down_bias, index, chunk->in.rows, tile);
            kernels->scatter(tile, chunk->in.rows, job->visit_rows + chunk->first_visit,
                             job->visit_weights + chunk->first_visit, totals[index - begin][0]);
        }
    for (int index = begin; index < end; index++)
        store_tile(job->runtime, totals[index - begin][0], *out->count, NM_PANEL, out, out->data + index * NM_PANEL);
}

/* A unit is one panel of output columns, over every chunk. */
static void sum_task(const void *argument, int begin, int end, void *scratch) {
    const Dispatch *job = argument;
    const int most_panels = larger(1, TOTALS_BYTES / (larger(1, *job->op->out.count) * NM_PANEL * sizeof(float)));
    const int passes = divide_up(end - begin, most_panels);
    for (int pass = 0; pass < passes; pass++)
        sum_panels(job, begin + range_start(end - begin, passes, pass),
                   begin + range_start(end - begin, passes, pass + 1), scratch);
}

static void count_work(const Dispatch *job, NmCounter *counter) {
    for (const Chunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++) {
        const NmMatrix *matrices[] = {&chunk->expert->gate, &chunk->expert->up, &chunk->expert->down};
        for (int i = 0; i < 3; i++) {
            count_product(job->runtime, counter, matrices[i], chunk->in.rows);
            if (chunk == job->chunks || chunk->expert != chunk[-1].expert)
                counter->weight_bytes += nm_matrix_bytes(matrices[i]);
        }
    }
}

static Phase gate_and_up_phase(const Dispatch *job) {
    if (!job->divides_runs)
        return (Phase){.task = gate_and_up_runs_task, .argument = job, .units = job->run_count, .grain = 1};
    /* A piece gathers its chunk's rows anew, which a few panels repay. */
    const int for_gathering = smaller(RUN_BLOCKS, job->panel_count / (GATE_PIECES_PER_THREAD * job->runtime->threads));
    const int for_bundles = grain_for(job->runtime, job->panel_count, gate_and_up_ways(job));
    const int grain = has_single_rows(job) ? for_bundles : larger(1, for_gathering);
    return (Phase){.task = gate_and_up_panels_task, .argument = job, .units = job->panel_count, .grain = grain};
}

static void run_with_kept_tiles(const Dispatch *job) {
    const NmRuntime *runtime = job->runtime;
    const int panels = job->op->out.stride / NM_PANEL;
    const int down_units = job->chunk_count * panels;
    Phase phases[] = {
        gate_and_up_phase(job),
        {.task = down_task,
         .argument = job,
         .units = down_units,
         .grain = grain_for(runtime, down_units, runtime->reading.streams),
         .needs = hidden_rows_for_down,
         .prefetch = prefetch_down},
        {.task = sum_task,
         .argument = job,
         .units = panels,
         .grain = larger(1, smaller(MOST_SUM_GRAIN, panels / runtime->threads)),
         .needs = tiles_for_sum},
    };
    pool_run_phases(runtime->pool, phases, 3);
}

static void count_routes(const NmExperts *op) {
    for (int row = 0; row < *op->in.count; row++) {
        const NmRoute *routes = (const NmRoute *)row_at(&op->routes, row);
        for (int k = 0; k < op->top_k; k++) op->routed_rows[routes[k].expert]++;
    }
}

/* While the disk reads the missing experts, the others go through gate and up. */
static NmStatus fetch_missing_experts(NmRuntime *runtime, Dispatch *job) {
    NmStoredExpert *missing[job->op->expert_count];
    Fetch fetch;
    if (!start_fetch(job, missing, &fetch)) return NM_NO_MEMORY;
    if (!fetch.count) return NM_OK;
    Phase gate_and_up = gate_and_up_phase(job);
    pool_run_phases(runtime->pool, &gate_and_up, 1);
    for (int i = 0; i < job->chunk_count; i++) job->chunks[i].is_skipped = !job->chunks[i].is_skipped;
    return finish_fetch(runtime, &fetch);
}

NmStatus run_experts(NmRuntime *runtime, const NmExperts *op, NmCounter *counter) {
    Dispatch job;
    if (!group_by_expert(runtime, op, &job)) return NM_NO_MEMORY;
    if (gate_and_up_ways(&job) * job.scratch_bytes > THREAD_SCRATCH_BYTES) return NM_NO_MEMORY;
    pool_run(runtime->pool, fill_task, &job, *op->in.count, ROW_GRAIN);
    if (op->routed_rows) count_routes(op);
    const NmStatus status = op->store ? fetch_missing_experts(runtime, &job) : NM_OK;
    if (status != NM_OK) return status;
    if (job.kept_tiles && job.chunk_count) {
        run_with_kept_tiles(&job);
    } else {
        Phase gate_and_up = gate_and_up_phase(&job);
        pool_run_phases(runtime->pool, &gate_and_up, 1);
        const int panels = op->out.stride / NM_PANEL;
        const int grain = grain_for(runtime, panels, LONG_SUM_GRAIN);
        pool_run(runtime->pool, sum_task, &job, panels, job.chunk_count ? grain : MOST_SUM_GRAIN);
    }
    count_work(&job, counter);
    return NM_OK;
}
