#include "ops/dispatch.h"
#include "runtime/stealing.h"

/* With few visits memory is the bound, and down is best read in order, its tiles kept for the sum. With many visits,
 * those tiles leave the caches. They are then kept only if the sum alone has too few panels for the threads. */
enum { MOST_KEPT_VISITS = 256, KEPT_BYTES_PER_THREAD = 4 << 20, LEAST_PANELS_PER_THREAD = 2 };
enum { LEAST_RUNS_PER_THREAD = 16 };
enum { LEAST_CHUNK_LIMIT = 32 };

/* Threads sort the visits of a long step in sections of rows, each of which has a count for every expert. */
enum { LEAST_SECTION_ROWS = 64, MOST_COUNTS = 8192 };

typedef struct {
    Dispatch *dispatch;
    int sections;
    int experts; /* A shared expert counts as the last. */
    int *counts; /* This is [section][expert]. Each count then turns into the place of its next visit. */
} Sorting;

static const NmExpert *expert_at(const NmExperts *op, int expert) {
    return expert < op->expert_count ? &op->experts[expert] : op->shared;
}

static int routes_per_row(const NmExperts *op) { return op->top_k + (op->shared != NULL); }

static NmRoute route_at(const NmExperts *op, int row, int k) {
    if (k < op->top_k) return ((const NmRoute *)row_at(&op->routes, row))[k];
    return (NmRoute){.expert = op->expert_count, .weight = ((const NmRoute *)row_at(&op->shared_routes, row))->weight};
}

static bool is_held(const NmExperts *op, int expert) {
    const bool is_elsewhere = op->are_elsewhere && expert < op->expert_count && op->are_elsewhere[expert];
    return !is_elsewhere && expert_at(op, expert)->gate.columns > 0;
}

static Range rows_of_section(const Sorting *sorting, int section) {
    const int rows = *sorting->dispatch->op->in.count;
    return (Range){range_start(rows, sorting->sections, section), range_start(rows, sorting->sections, section + 1)};
}

/* A unit of this task and the next is one section. */
static void count_task(const void *argument, int begin, int end, void *scratch) {
    const Sorting *sorting = argument;
    const NmExperts *op = sorting->dispatch->op;
    (void)scratch;
    for (int section = begin; section < end; section++) {
        const Range rows = rows_of_section(sorting, section);
        int *counts = sorting->counts + section * sorting->experts;
        memset(counts, 0, sorting->experts * sizeof *counts);
        for (int row = rows.begin; row < rows.end; row++)
            for (int k = 0; k < routes_per_row(op); k++) {
                const int expert = route_at(op, row, k).expert;
                if (is_held(op, expert)) counts[expert]++;
            }
    }
}

static void place_task(const void *argument, int begin, int end, void *scratch) {
    const Sorting *sorting = argument;
    const Dispatch *dispatch = sorting->dispatch;
    const NmExperts *op = dispatch->op;
    (void)scratch;
    for (int section = begin; section < end; section++) {
        const Range rows = rows_of_section(sorting, section);
        int *places = sorting->counts + section * sorting->experts;
        for (int row = rows.begin; row < rows.end; row++)
            for (int k = 0; k < routes_per_row(op); k++) {
                const NmRoute route = route_at(op, row, k);
                if (!is_held(op, route.expert)) continue;
                const int visit = places[route.expert]++;
                dispatch->visit_rows[visit] = row;
                dispatch->visit_weights[visit] = route.weight;
            }
    }
}

typedef struct {
    int expert;
    int visits;
} Load;

/* Turns the counts into places. Writes the experts that have visits, and returns how many those are. */
static int find_loads(const Sorting *sorting, Load *loads) {
    int count = 0;
    int place = 0;
    for (int expert = 0; expert < sorting->experts; expert++) {
        const int first = place;
        for (int section = 0; section < sorting->sections; section++) {
            int *entry = &sorting->counts[section * sorting->experts + expert];
            const int visits = *entry;
            *entry = place;
            place += visits;
        }
        loads[count] = (Load){expert, place - first};
        count += place > first;
    }
    return count;
}

/* Writes the chunk only if the chunks have their memory already. `*bytes` grows by its hidden operand. */
static void add_chunk(Dispatch *dispatch, const NmExpert *expert, int rows, size_t *bytes) {
    const NmRuntime *runtime = dispatch->runtime;
    const int panels = panel_count(&expert->gate);
    Chunk chunk = {.expert = expert,
                   .first_visit = dispatch->visit_count,
                   .first_panel = dispatch->panel_count,
                   .first_run = dispatch->run_count,
                   .first_float = dispatch->float_count,
                   .in = {.rows = rows, .blocks = block_count(&expert->gate)},
                   .hidden = {.rows = rows, .blocks = block_count(&expert->down)}};
    size_t scratch_bytes = SCRATCH_TILES * rows * NM_PANEL * sizeof(float);
    operand_reserve(runtime, &chunk.in, format_for(runtime, expert->gate.type), &scratch_bytes);
    if (has_up(dispatch->op)) operand_reserve(runtime, &chunk.in, format_for(runtime, expert->up.type), &scratch_bytes);
    operand_reserve(runtime, &chunk.hidden, format_for(runtime, expert->down.type), bytes);
    if (scratch_bytes > dispatch->scratch_bytes) dispatch->scratch_bytes = scratch_bytes;
    dispatch->row.formats |= chunk.in.formats;
    if (dispatch->chunks) dispatch->chunks[dispatch->chunk_count] = chunk;
    dispatch->chunk_count++;
    dispatch->visit_count += rows;
    dispatch->panel_count += panels;
    dispatch->run_count += divide_up(panels, RUN_BLOCKS);
    dispatch->float_count += (size_t)rows * panels * NM_PANEL;
}

/* Threads own equal numbers of units, and beyond one group they cannot take much from each other. So there, an expert
 * with far more visits than the others, as a shared one has, is cut into chunks of nearly the usual size. */
static int most_chunk_rows(const NmRuntime *runtime, const Load *loads, int load_count) {
    if (runtime->threads <= MAX_GROUP_THREADS || !load_count) return chunk_rows(runtime);
    int visits = 0;
    for (int i = 0; i < load_count; i++) visits += loads[i].visits;
    return smaller(chunk_rows(runtime), round_up(3 * visits / (2 * load_count), LEAST_CHUNK_LIMIT));
}

/* Cuts each expert's visits into chunks of nearly equal size. Returns the bytes that their hidden operands take. */
static size_t cut_chunks(Dispatch *dispatch, const Load *loads, int load_count) {
    const int most_rows = most_chunk_rows(dispatch->runtime, loads, load_count);
    size_t bytes = 0;
    dispatch->chunk_count = 0;
    dispatch->visit_count = 0;
    dispatch->panel_count = 0;
    dispatch->run_count = 0;
    dispatch->float_count = 0;
    for (const Load *load = loads; load < loads + load_count; load++) {
        int rows_left = load->visits;
        for (int chunks_left = divide_up(rows_left, most_rows); chunks_left > 0; chunks_left--) {
            const int rows = divide_up(rows_left, chunks_left);
            add_chunk(dispatch, expert_at(dispatch->op, load->expert), rows, &bytes);
            rows_left -= rows;
        }
    }
    return bytes;
}

static size_t kept_tile_bytes(const Dispatch *dispatch) {
    return (size_t)dispatch->visit_count * dispatch->op->out.stride * sizeof(float);
}

static bool should_keep_tiles(const Dispatch *dispatch) {
    const int threads = dispatch->runtime->threads;
    if (dispatch->visit_count <= MOST_KEPT_VISITS) return true;
    const bool has_few_panels = dispatch->op->out.stride / NM_PANEL < LEAST_PANELS_PER_THREAD * threads;
    return has_few_panels && kept_tile_bytes(dispatch) <= (size_t)threads * KEPT_BYTES_PER_THREAD;
}

/* Lays out what follows the hidden operands, which take `bytes`. */
static bool allocate(NmRuntime *runtime, Dispatch *dispatch, size_t bytes) {
    const NmExperts *op = dispatch->op;
    for (Format format = 0; format < FORMATS; format++)
        if (has_format(&dispatch->row, format))
            dispatch->row.offsets[format] =
                reserve(&dispatch->row_bytes, piece_count(format, dispatch->row.blocks) * piece_bytes(format));
    const bool keeps_tiles = should_keep_tiles(dispatch);
    dispatch->divides_runs = keeps_tiles || dispatch->run_count < LEAST_RUNS_PER_THREAD * runtime->threads;
    const bool keeps_floats = dispatch->divides_runs && takes_runs(runtime);

    const size_t rows = reserve(&bytes, *op->in.count * dispatch->row_bytes);
    const size_t chunks = reserve(&bytes, dispatch->chunk_count * sizeof(Chunk));
    const size_t visit_rows = reserve(&bytes, dispatch->visit_count * sizeof(int32_t));
    const size_t visit_weights = reserve(&bytes, dispatch->visit_count * sizeof(float));
    const size_t tiles = reserve(&bytes, keeps_tiles ? kept_tile_bytes(dispatch) : 0);
    const size_t floats = reserve(&bytes, keeps_floats ? dispatch->float_count * sizeof(float) : 0);
    const size_t progress_bytes = keeps_floats ? dispatch->run_count * sizeof(RunProgress) : 0;
    const size_t progress = reserve(&bytes, progress_bytes);
    uint8_t *memory = shared_scratch(runtime, bytes);
    if (!memory) return false;

    dispatch->memory = memory;
    dispatch->rows = memory + rows;
    dispatch->chunks = (Chunk *)(memory + chunks);
    dispatch->visit_rows = (int32_t *)(memory + visit_rows);
    dispatch->visit_weights = (float *)(memory + visit_weights);
    dispatch->kept_tiles = keeps_tiles ? (float *)(memory + tiles) : NULL;
    dispatch->hidden_floats = (float *)(memory + floats);
    dispatch->progress = (RunProgress *)(memory + progress);
    memset(dispatch->progress, 0, progress_bytes);
    return true;
}

bool group_by_expert(NmRuntime *runtime, const NmExperts *op, Dispatch *dispatch) {
    *dispatch = (Dispatch){.runtime = runtime, .op = op, .row = {.rows = 1, .blocks = op->in.stride / NM_BLOCK}};
    const int experts = op->expert_count + (op->shared != NULL);
    const int most_sections = smaller(runtime->threads, MOST_COUNTS / experts);
    const int sections = larger(1, smaller(most_sections, *op->in.count / LEAST_SECTION_ROWS));
    int counts[sections * experts];
    const Sorting sorting = {.dispatch = dispatch, .sections = sections, .experts = experts, .counts = counts};
    pool_run(runtime->pool, count_task, &sorting, sections, 1);
    Load loads[experts];
    const int load_count = find_loads(&sorting, loads);

    /* The first cut only measures. */
    const size_t hidden_bytes = cut_chunks(dispatch, loads, load_count);
    if (!allocate(runtime, dispatch, hidden_bytes)) return false;
    cut_chunks(dispatch, loads, load_count);
    pool_run(runtime->pool, place_task, &sorting, sections, 1);
    return true;
}
