#include "slots.h"

/* With few slots memory is the bound, and down is best read in order, its tiles kept for the sum.
 * With many, those tiles would not fit any cache. */
enum { MOST_KEPT_SLOTS = 256 };
enum { LEAST_RUNS_PER_THREAD = 4 };

static const NmRoute *routes_of(const NmExperts *op, int row) { return (const NmRoute *)row_at(&op->routes, row); }

static bool is_held(const NmExperts *op, int expert) { return op->experts[expert].gate.columns > 0; }

/* Writes the chunk only if there is room for the chunks yet. `*bytes` grows by its hidden operand. */
static void add_chunk(Slots *slots, const NmExpert *expert, int rows, size_t *bytes) {
    const NmRuntime *runtime = slots->runtime;
    const int panels = panel_count(&expert->gate);
    Chunk chunk = {.expert = expert,
                   .first_slot = slots->slot_count,
                   .first_panel = slots->panel_count,
                   .first_run = slots->run_count,
                   .first_float = slots->float_count,
                   .in = {.rows = rows, .blocks = block_count(&expert->gate)},
                   .hidden = {.rows = rows, .blocks = block_count(&expert->down)}};
    size_t scratch_bytes = SCRATCH_TILES * rows * NM_PANEL * sizeof(float);
    operand_reserve(runtime, &chunk.in, format_for(runtime, expert->gate.type), &scratch_bytes);
    operand_reserve(runtime, &chunk.in, format_for(runtime, expert->up.type), &scratch_bytes);
    operand_reserve(runtime, &chunk.hidden, format_for(runtime, expert->down.type), bytes);
    if (scratch_bytes > slots->scratch_bytes) slots->scratch_bytes = scratch_bytes;
    slots->row.formats |= chunk.in.formats;
    if (slots->chunks) slots->chunks[slots->chunk_count] = chunk;
    slots->chunk_count++;
    slots->slot_count += rows;
    slots->panel_count += panels;
    slots->run_count += divide_up(panels, RUN_BLOCKS);
    slots->float_count += (size_t)rows * panels * NM_PANEL;
}

/* Cuts each expert's slots into chunks of nearly equal size. Returns the bytes that their hidden operands take. */
static size_t cut_chunks(Slots *slots, const int *visits) {
    size_t bytes = 0;
    slots->chunk_count = slots->slot_count = slots->panel_count = slots->run_count = 0;
    slots->float_count = 0;
    for (int e = 0; e < slots->op->expert_count; e++)
        for (int left = visits[e], parts = divide_up(left, chunk_rows(slots->runtime)); left; parts--) {
            const int rows = divide_up(left, parts);
            add_chunk(slots, &slots->op->experts[e], rows, &bytes);
            left -= rows;
        }
    return bytes;
}

/* A counting sort, which uses up `visits`. */
static void fill_slots(Slots *slots, int *visits) {
    const NmExperts *op = slots->op;
    for (int e = 0, slot = 0; e < op->expert_count; e++) {
        const int count = visits[e];
        visits[e] = slot;
        slot += count;
    }
    for (int r = 0; r < *op->in.count; r++)
        for (const NmRoute *route = routes_of(op, r); route < routes_of(op, r) + op->top_k; route++)
            if (is_held(op, route->expert)) {
                const int slot = visits[route->expert]++;
                slots->slot_rows[slot] = r;
                slots->slot_weights[slot] = route->weight;
            }
}

/* Lays out what follows the hidden operands, which take `bytes`. */
static bool allocate(NmRuntime *runtime, Slots *slots, size_t bytes) {
    const NmExperts *op = slots->op;
    for (Format format = 0; format < FORMATS; format++)
        if (has_format(&slots->row, format))
            slots->row.offsets[format] =
                reserve(&slots->row_bytes, piece_count(format, slots->row.blocks) * piece_bytes(format));
    const bool keeps_tiles = slots->slot_count <= MOST_KEPT_SLOTS;
    slots->shares_runs = keeps_tiles || slots->run_count < LEAST_RUNS_PER_THREAD * runtime->threads;
    const bool keeps_floats = slots->shares_runs && takes_runs(runtime);

    const size_t rows = reserve(&bytes, *op->in.count * slots->row_bytes);
    const size_t chunks = reserve(&bytes, slots->chunk_count * sizeof(Chunk));
    const size_t slot_rows = reserve(&bytes, slots->slot_count * sizeof(int32_t));
    const size_t slot_weights = reserve(&bytes, slots->slot_count * sizeof(float));
    const size_t tiles = reserve(&bytes, keeps_tiles ? slots->slot_count * op->out.stride * sizeof(float) : 0);
    const size_t floats = reserve(&bytes, keeps_floats ? slots->float_count * sizeof(float) : 0);
    const size_t progress_bytes = keeps_floats ? slots->run_count * sizeof(RunProgress) : 0;
    const size_t progress = reserve(&bytes, progress_bytes);
    uint8_t *memory = slots->memory = shared_scratch(runtime, bytes);
    if (!memory) return false;

    slots->rows = memory + rows;
    slots->chunks = (Chunk *)(memory + chunks);
    slots->slot_rows = (int32_t *)(memory + slot_rows);
    slots->slot_weights = (float *)(memory + slot_weights);
    slots->kept_tiles = keeps_tiles ? (float *)(memory + tiles) : NULL;
    slots->hidden_floats = (float *)(memory + floats);
    slots->progress = memset(memory + progress, 0, progress_bytes);
    return true;
}

bool group_by_expert(NmRuntime *runtime, const NmExperts *op, Slots *slots) {
    *slots = (Slots){.runtime = runtime, .op = op, .row = {.rows = 1, .blocks = op->in.stride / NM_BLOCK}};
    int visits[op->expert_count];
    memset(visits, 0, sizeof visits);
    for (int r = 0; r < *op->in.count; r++)
        for (int k = 0; k < op->top_k; k++)
            visits[routes_of(op, r)[k].expert] += is_held(op, routes_of(op, r)[k].expert);

    /* The first cut only measures. */
    if (!allocate(runtime, slots, cut_chunks(slots, visits))) return false;
    cut_chunks(slots, visits);
    fill_slots(slots, visits);
    return true;
}
