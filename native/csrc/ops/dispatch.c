#include "ops/dispatch.h"

/* With few visits memory is the bound, and down is best read in order, its tiles kept for the sum.
 * With many, those tiles would not fit any cache. */
enum { MOST_KEPT_VISITS = 256 };
enum { LEAST_RUNS_PER_THREAD = 4 };

static const NmRoute *routes_of(const NmExperts *op, int row) { return (const NmRoute *)row_at(&op->routes, row); }

static bool is_held(const NmExperts *op, int expert) { return op->experts[expert].gate.columns > 0; }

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
    operand_reserve(runtime, &chunk.in, format_for(runtime, expert->up.type), &scratch_bytes);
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

/* Cuts each expert's visits into chunks of nearly equal size. Returns the bytes that their hidden operands take. */
static size_t cut_chunks(Dispatch *dispatch, const int *visit_counts) {
    size_t bytes = 0;
    dispatch->chunk_count = 0;
    dispatch->visit_count = 0;
    dispatch->panel_count = 0;
    dispatch->run_count = 0;
    dispatch->float_count = 0;
    for (int expert = 0; expert < dispatch->op->expert_count; expert++) {
        int rows_left = visit_counts[expert];
        for (int chunks_left = divide_up(rows_left, chunk_rows(dispatch->runtime)); chunks_left > 0; chunks_left--) {
            const int rows = divide_up(rows_left, chunks_left);
            add_chunk(dispatch, &dispatch->op->experts[expert], rows, &bytes);
            rows_left -= rows;
        }
    }
    return bytes;
}

/* Does a counting sort, in which each expert's count turns into the place of its next visit. */
static void sort_visits(Dispatch *dispatch, int *visit_counts) {
    const NmExperts *op = dispatch->op;
    int total = 0;
    for (int expert = 0; expert < op->expert_count; expert++) {
        const int count = visit_counts[expert];
        visit_counts[expert] = total;
        total += count;
    }
    for (int row = 0; row < *op->in.count; row++)
        for (int k = 0; k < op->top_k; k++) {
            const NmRoute route = routes_of(op, row)[k];
            if (!is_held(op, route.expert)) continue;
            const int visit = visit_counts[route.expert]++;
            dispatch->visit_rows[visit] = row;
            dispatch->visit_weights[visit] = route.weight;
        }
}

/* Lays out what follows the hidden operands, which take `bytes`. */
static bool allocate(NmRuntime *runtime, Dispatch *dispatch, size_t bytes) {
    const NmExperts *op = dispatch->op;
    for (Format format = 0; format < FORMATS; format++)
        if (has_format(&dispatch->row, format))
            dispatch->row.offsets[format] =
                reserve(&dispatch->row_bytes, piece_count(format, dispatch->row.blocks) * piece_bytes(format));
    const bool keeps_tiles = dispatch->visit_count <= MOST_KEPT_VISITS;
    dispatch->divides_runs = keeps_tiles || dispatch->run_count < LEAST_RUNS_PER_THREAD * runtime->threads;
    const bool keeps_floats = dispatch->divides_runs && takes_runs(runtime);

    const size_t rows = reserve(&bytes, *op->in.count * dispatch->row_bytes);
    const size_t chunks = reserve(&bytes, dispatch->chunk_count * sizeof(Chunk));
    const size_t visit_rows = reserve(&bytes, dispatch->visit_count * sizeof(int32_t));
    const size_t visit_weights = reserve(&bytes, dispatch->visit_count * sizeof(float));
    const size_t tiles = reserve(&bytes, keeps_tiles ? dispatch->visit_count * op->out.stride * sizeof(float) : 0);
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
    int visit_counts[op->expert_count];
    memset(visit_counts, 0, sizeof visit_counts);
    for (int row = 0; row < *op->in.count; row++)
        for (int k = 0; k < op->top_k; k++) {
            const int expert = routes_of(op, row)[k].expert;
            if (is_held(op, expert)) visit_counts[expert]++;
        }

    /* The first cut only measures. */
    const size_t hidden_bytes = cut_chunks(dispatch, visit_counts);
    if (!allocate(runtime, dispatch, hidden_bytes)) return false;
    cut_chunks(dispatch, visit_counts);
    sort_visits(dispatch, visit_counts);
    return true;
}
