/* Routed experts, fused: group the rows by expert, then gate, up and SwiGLU, then down.
 *
 * A slot is one row's visit to one expert. Slots are sorted by expert and cut into chunks. Each row
 * is prepared once, and the thread that takes a chunk gathers its rows into its own cache. In the
 * last phase a thread owns whole output columns, so the experts add up in a fixed order. */
#include "bundle.h"
#include "ops.h"

enum { FILL_GRAIN = 8, SUM_GRAIN = 16 };

/* With few slots memory is the bound, and down is best read in order, its tiles kept for the sum.
 * With many, those tiles would not fit any cache. */
enum { MOST_KEPT_SLOTS = 256 };

typedef struct {
    const NmExpert *expert;
    int first_slot, first_unit;
    Operand in, hidden; /* `in` lies in a thread's scratch, after the tiles of gate and up */
} Chunk;

typedef struct {
    const NmRuntime *runtime;
    const NmExperts *op;
    uint8_t *memory;
    Operand row; /* of each row of the input, which are `row_bytes` apart */
    size_t row_bytes, scratch_bytes;
    uint8_t *rows;
    Chunk *chunks;
    int32_t *slot_rows;
    float *slot_weights, *tiles;
    int chunk_count, slot_count, unit_count, expand_ways;
} Job;

static const NmRoute *routes_of(const NmExperts *op, int row) { return (const NmRoute *)row_at(&op->routes, row); }

static bool is_held(const NmExperts *op, int expert) { return op->experts[expert].gate.columns > 0; }

/* Cuts each expert's slots into chunks, which it writes only if the job has room for them yet.
 * Returns the bytes that their hidden rows take. */
static size_t cut_chunks(Job *job, const int *visits) {
    size_t bytes = 0;
    job->chunk_count = job->slot_count = job->unit_count = 0;
    for (int e = 0; e < job->op->expert_count; e++) {
        const NmExpert *expert = &job->op->experts[e];
        for (int left = visits[e], parts = divide_up(left, chunk_rows(job->runtime)); left; parts--) {
            int rows = divide_up(left, parts);
            Chunk chunk = {expert, job->slot_count, job->unit_count,
                           .in = {.rows = rows, .blocks = block_count(&expert->gate)},
                           .hidden = {.rows = rows, .blocks = block_count(&expert->down)}};
            size_t scratch = 2 * rows * NM_PANEL * sizeof(float);
            operand_reserve(job->runtime, &chunk.in, expert->gate.type, &scratch);
            operand_reserve(job->runtime, &chunk.in, expert->up.type, &scratch);
            if (scratch > job->scratch_bytes) job->scratch_bytes = scratch;
            job->row.formats |= chunk.in.formats;
            operand_reserve(job->runtime, &chunk.hidden, expert->down.type, &bytes);
            if (job->chunks) job->chunks[job->chunk_count] = chunk;
            job->chunk_count++, job->slot_count += rows, job->unit_count += panel_count(&expert->gate);
            left -= rows;
        }
    }
    return bytes;
}

/* A counting sort, which uses up `visits`. */
static void fill_slots(Job *job, int *visits) {
    const NmExperts *op = job->op;
    for (int e = 0, slot = 0; e < op->expert_count; e++) slot += visits[e], visits[e] = slot - visits[e];
    for (int r = 0; r < *op->in.count; r++)
        for (const NmRoute *route = routes_of(op, r); route < routes_of(op, r) + op->top_k; route++)
            if (is_held(op, route->expert)) {
                int slot = visits[route->expert]++;
                job->slot_rows[slot] = r, job->slot_weights[slot] = route->weight;
            }
}

static bool group(Job *job, NmRuntime *runtime) {
    const NmExperts *op = job->op;
    int visits[op->expert_count];
    memset(visits, 0, sizeof visits);
    for (int r = 0; r < *op->in.count; r++)
        for (int k = 0; k < op->top_k; k++)
            visits[routes_of(op, r)[k].expert] += is_held(op, routes_of(op, r)[k].expert);

    size_t bytes = cut_chunks(job, visits);
    for (Format format = 0; format < FORMATS; format++)
        if (job->row.formats >> format & 1)
            job->row.offsets[format] = reserve(&job->row_bytes, job->row.blocks * block_bytes(format));
    size_t prepared = reserve(&bytes, *op->in.count * job->row_bytes);
    size_t chunks = reserve(&bytes, job->chunk_count * sizeof(Chunk));
    size_t rows = reserve(&bytes, job->slot_count * sizeof(int32_t));
    size_t weights = reserve(&bytes, job->slot_count * sizeof(float));
    bool keeps_tiles = job->slot_count <= MOST_KEPT_SLOTS;
    size_t tiles = reserve(&bytes, keeps_tiles * job->slot_count * op->out.stride * sizeof(float));
    job->expand_ways = job->slot_count < 2 * job->chunk_count ? runtime->kernels->streams / 2 : 1;
    if (job->expand_ways * job->scratch_bytes > THREAD_SCRATCH_BYTES || !(job->memory = shared_scratch(runtime, bytes)))
        return false;
    job->rows = job->memory + prepared;
    job->tiles = keeps_tiles ? (float *)(job->memory + tiles) : NULL;
    job->chunks = (Chunk *)(job->memory + chunks);
    job->slot_rows = (int32_t *)(job->memory + rows), job->slot_weights = (float *)(job->memory + weights);
    cut_chunks(job, visits);
    fill_slots(job, visits);
    return true;
}

static void fill_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int r = begin; r < end; r++)
        operand_fill(job->runtime, &job->row, job->rows + r * job->row_bytes, 0, 0, job->row.blocks,
                     row_at(&job->op->in, r));
}

INLINE void gather_format(const Job *job, const Chunk *chunk, Format format, uint8_t *scratch) {
    const size_t size = block_bytes(format);
    for (int r = 0; r < chunk->in.rows && chunk->in.formats >> format & 1; r++) {
        const uint8_t *in =
            job->rows + job->slot_rows[chunk->first_slot + r] * job->row_bytes + job->row.offsets[format];
        uint8_t *out = scratch + chunk->in.offsets[format] + r * size;
        for (int b = 0; b < chunk->in.blocks; b++) memcpy(out + b * chunk->in.rows * size, in + b * size, size);
    }
}

/* A unit is one panel of gate and of up, which make one block of the hidden rows. */
static void expand(const Job *job, const Chunk *chunk, int index, bool is_first, Bundle *bundle, uint8_t *scratch) {
    const NmExpert *expert = chunk->expert;
    Panel gate = panel_at(&expert->gate, index), up = panel_at(&expert->up, index);
    if (index + 1 == panel_count(&expert->gate) && chunk + 1 < job->chunks + job->chunk_count)
        gate.next = chunk[1].expert->gate.data, up.next = chunk[1].expert->up.data;
    if (!is_bundled(&chunk->in, &gate)) up.next = gate.next, gate.next = up.data;
    else if (is_first) prefetch_start(&up);
    if (is_first) prefetch_start(&gate);
    if (is_first || index == 0)
        FOR_UNROLLED (Format format = 0; format < FORMATS; format++) gather_format(job, chunk, format, scratch);
    bundle_multiply(bundle, &chunk->in, scratch, &gate, (float *)scratch);
    bundle_multiply(bundle, &chunk->in, scratch, &up, (float *)scratch + chunk->in.rows * NM_PANEL);
}

static void activate(const Job *job, const Chunk *chunk, int index, float *gates) {
    const int rows = chunk->in.rows;
    float *ups = gates + rows * NM_PANEL;
    add_bias(job->runtime, chunk->expert->gate_bias, index, rows, gates);
    add_bias(job->runtime, chunk->expert->up_bias, index, rows, ups);
    job->runtime->kernels->swiglu(gates, ups, rows * NM_PANEL, job->op->clamp);
    for (int r = 0; r < rows; r++)
        operand_fill(job->runtime, &chunk->hidden, job->memory, r, index, 1, gates + r * NM_PANEL);
}

static void expand_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const int length = divide_up(end - begin, job->expand_ways);
    const Chunk *chunks[MOST_STREAMS / 2], *last = job->chunks + job->chunk_count - 1;
    Bundle bundle = {job->runtime, .count = 0};
    for (int turn = 0; turn < length; turn++) {
        for (int way = 0, unit = begin + turn; unit < end; way++, unit += length) {
            if (!turn) chunks[way] = job->chunks;
            while (chunks[way] < last && unit >= chunks[way][1].first_unit) chunks[way]++;
            expand(job, chunks[way], unit - chunks[way]->first_unit, !turn, &bundle,
                   (uint8_t *)scratch + way * job->scratch_bytes);
        }
        bundle_finish(&bundle);
        for (int way = 0, unit = begin + turn; unit < end; way++, unit += length)
            activate(job, chunks[way], unit - chunks[way]->first_unit,
                     (float *)((uint8_t *)scratch + way * job->scratch_bytes));
    }
}

static float *kept_tile(const Job *job, const Chunk *chunk, int index) {
    return job->tiles + (size_t)chunk->first_slot * job->op->out.stride + index * chunk->in.rows * NM_PANEL;
}

/* A unit is one panel of down. */
static void contract_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const int panels = job->op->out.stride / NM_PANEL, length = divide_up(end - begin, job->runtime->kernels->streams);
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
    const Job *job = argument;
    const NmRows *out = &job->op->out;
    const Chunk *last = job->chunks + job->chunk_count - 1;
    for (int r = 0; r < *out->count; r++)
        memset(row_at(out, r) + begin * NM_PANEL, 0, (end - begin) * NM_PANEL * sizeof(float));
    for (const Chunk *chunk = job->chunks; chunk <= last; chunk++)
        for (int index = begin; index < end; index++) {
            float *tile = job->tiles ? kept_tile(job, chunk, index) : scratch;
            if (!job->tiles) {
                Panel down = panel_at(&chunk->expert->down, index);
                if (index + 1 == end && chunk < last) down.next = panel_at(&chunk[1].expert->down, begin).data;
                for (int slot = chunk->first_slot; slot < chunk->first_slot + chunk->in.rows; slot++)
                    for (int i = 0; i < NM_PANEL; i += CACHE_LINE / sizeof(float))
                        __builtin_prefetch(row_at(out, job->slot_rows[slot]) + index * NM_PANEL + i, 1, 2);
                operand_multiply(job->runtime, &chunk->hidden, job->memory, &down, tile, false);
            }
            add_bias(job->runtime, chunk->expert->down_bias, index, chunk->in.rows, tile);
            job->runtime->kernels->scatter(tile, chunk->in.rows, job->slot_rows + chunk->first_slot,
                                           job->slot_weights + chunk->first_slot, out->data + index * NM_PANEL,
                                           out->stride);
        }
}

static void count_work(const Job *job, NmCounter *counter) {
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
    Job job = {.runtime = runtime, .op = op, .row = {.rows = 1, .blocks = op->in.stride / NM_BLOCK}};
    if (!group(&job, runtime)) return NM_NO_MEMORY;
    pool_run(runtime->pool, fill_task, &job, *op->in.count, FILL_GRAIN);
    pool_run(runtime->pool, expand_task, &job, job.unit_count, grain_for(runtime, job.unit_count, job.expand_ways));
    int panels = op->out.stride / NM_PANEL;
    if (job.tiles)
        pool_run(runtime->pool, contract_task, &job, job.chunk_count * panels,
                 grain_for(runtime, job.chunk_count * panels, runtime->kernels->streams));
    pool_run(runtime->pool, sum_task, &job, panels, job.tiles ? SUM_GRAIN : 1);
    count_work(&job, counter);
    return NM_OK;
}
