/* A recurrent layer, read in the chunks that kernels/chunk.h explains. Each sequence's state lies in a slot:
 *
 *   state [value head][value size / 32][key size][32] | ring [NM_RING] of inputs, each at its position % NM_RING
 *
 * The state is that at the start of the chunk in which the sequence is settled, and the ring has the inputs since then.
 * So most steps of generation only read the state, and draft tokens never have to be undone. */
#include "ops/history.h"
#include "ops/ops.h"
#include <math.h>

enum { UNITS_PER_THREAD = 2 };

typedef struct {
    const Kernels *kernels;
    const NmRecur *op;
    int parts; /* A key head's strips are divided among so many units, each of which convolves the keys for itself. */
} RecurJob;

static int group_of(const NmRecur *op) { return op->value_heads / op->key_heads; }
static int strips_per_head(const NmRecur *op) { return op->value_size / NM_PANEL; }
static int strip_floats(const NmRecur *op) { return op->key_size * NM_PANEL; }
static size_t state_floats(const NmRecur *op) { return (size_t)op->value_heads * op->key_size * op->value_size; }
static size_t slot_floats(const NmRecur *op) { return state_floats(op) + NM_RING * op->in.stride; }

static Ring ring_of(const NmRecur *op) {
    return (Ring){.slots = op->slots + state_floats(op), .slot_floats = slot_floats(op), NM_RING, &op->in};
}

static float *strip_in(const NmRecur *op, int slot, int head, int index) {
    return op->slots + slot * slot_floats(op) + (size_t)(head * strips_per_head(op) + index) * strip_floats(op);
}

/* Returns value head number `index` of those that go with a key head. */
static int value_head_of(const NmRecur *op, int key_head, int index) {
    return op->is_tiled ? index * op->key_heads + key_head : key_head * group_of(op) + index;
}

static int alphas_per_head(const NmRecur *op) { return op->rule == NM_CHANNEL_DELTA ? op->key_size : 1; }

/* These return where a head begins in a row of the input. */
static int query_at(const NmRecur *op, int key_head) { return key_head * op->key_size; }
static int key_at(const NmRecur *op, int key_head) { return (op->key_heads + key_head) * op->key_size; }
static int values_at(const NmRecur *op, int head) { return key_at(op, op->key_heads) + head * op->value_size; }
static int convolved_width(const NmRecur *op) { return values_at(op, op->value_heads); }
static int alpha_at(const NmRecur *op, int head) { return convolved_width(op) + head * alphas_per_head(op); }
static int beta_at(const NmRecur *op, int head) { return alpha_at(op, op->value_heads) + head; }

static int chunk_start(int position) { return position - position % CHUNK_TOKENS; }

/* One unit's way through its sequence. */
typedef struct {
    const RecurJob *job;
    const NmSequence *sequence;
    int key_head;
    Range strips;                                 /* These are counted through the key head's value heads. */
    int start;                                    /* The chunk begins at this position. */
    const float *inputs[MAX_TAPS + CHUNK_TOKENS]; /* Token i's input is at MAX_TAPS + i, after the earlier inputs. */
    KeyChunk *chunk;
    float *spare_strips; /* The state goes on here, beyond where its slot keeps it. */
} Walk;

static const float *input_of(const Walk *walk, int token) { return walk->inputs[MAX_TAPS + token]; }

static void convolve_token(const Walk *walk, int token, int column, int count, float *out) {
    const NmRecur *op = walk->job->op;
    const int width = convolved_width(op);
    const int taps = smaller(op->taps, walk->start + token + 1);
    const float *inputs[MAX_TAPS];
    for (int tap = 0; tap < taps; tap++) inputs[tap] = input_of(walk, token + 1 - taps + tap) + column;
    const float *filter = op->filter + (op->taps - taps) * width + column;
    walk->job->kernels->convolve(inputs, filter, taps, width, op->bias ? op->bias + column : NULL, count, out);

    /* Rows lie too far apart for the CPU's own prefetcher. */
    prefetch_floats(input_of(walk, token) + CHUNK_TOKENS * op->in.stride + column, count);
}

static void prepare_keys(Walk *walk) {
    const NmRecur *op = walk->job->op;
    const NmSequence *sequence = walk->sequence;
    const Ring ring = ring_of(op);
    const int head = walk->key_head;
    KeyChunk *chunk = walk->chunk;
    chunk->tokens = smaller(CHUNK_TOKENS, end_of(sequence) - walk->start);
    chunk->first_answered = smaller(chunk->tokens, larger(0, sequence->position - walk->start));
    for (int token = larger(1 - op->taps, -walk->start); token < chunk->tokens; token++)
        walk->inputs[MAX_TAPS + token] = row_from(&ring, sequence, walk->start + token);

    for (int token = 0; token < chunk->tokens; token++) {
        convolve_token(walk, token, key_at(op, head), op->key_size, chunk->keys[token]);
        if (token >= chunk->first_answered)
            convolve_token(walk, token, query_at(op, head), op->key_size, chunk->queries[token]);
        if (op->rule == NM_CHANNEL_DELTA)
            walk->job->kernels->add_channel_decays(input_of(walk, token) + alpha_at(op, head),
                                                   op->offsets + head * op->key_size, op->rates[head],
                                                   op->lowest_log_decay, token, chunk);
    }
    walk->job->kernels->open_chunk(chunk);
}

static void prepare_values(const Walk *walk, int head, ValueChunk *out) {
    const NmRecur *op = walk->job->op;
    float log_decay = 0;
    for (int token = 0; token < CHUNK_TOKENS; token++) {
        if (token < walk->chunk->tokens) {
            const float *in = input_of(walk, token);
            const float step = op->rule == NM_CHANNEL_DELTA ? 0 : softplus(in[alpha_at(op, head)] + op->offsets[head]);
            log_decay += op->rates[head] * step;
            out->betas[token] = op->rule == NM_MAMBA ? step : logistic(in[beta_at(op, head)]);
        }
        out->log_decays[token] = log_decay;
    }
    out->skip = op->skips ? op->skips[head] : 0;
    walk->job->kernels->weigh_chunk(walk->chunk, out);
}

/* The slot keeps the state up to the chunk in which the sequence settles. Later chunks work on a copy. */
static void choose_states(const Walk *walk, float *in_slot, float *spare, Strip *strip) {
    const int end = end_of(walk->sequence);
    const int kept = chunk_start(smaller(end, walk->sequence->state.settles));
    const int next_start = walk->start + CHUNK_TOKENS;
    strip->state = walk->start <= kept ? in_slot : spare;
    if (next_start <= kept) strip->next_state = in_slot;
    else strip->next_state = next_start < end ? spare : NULL;
}

static void run_chunk(Walk *walk) {
    const NmRecur *op = walk->job->op;
    const NmSequence *sequence = walk->sequence;
    prepare_keys(walk);
    const int first_row = sequence->first_row + larger(0, walk->start - sequence->position);
    ValueChunk values;
    Strip strip;
    strip.out_stride = op->out.stride;
    for (int number = walk->strips.begin; number < walk->strips.end; number++) {
        const int head = value_head_of(op, walk->key_head, number / strips_per_head(op));
        const int index = number % strips_per_head(op);
        if (index == 0 || number == walk->strips.begin) prepare_values(walk, head, &values);
        for (int token = 0; token < walk->chunk->tokens; token++)
            convolve_token(walk, token, values_at(op, head) + index * NM_PANEL, NM_PANEL, strip.values[token]);
        float *spare = walk->spare_strips + (size_t)(number - walk->strips.begin) * strip_floats(op);
        choose_states(walk, strip_in(op, sequence->state.slot, head, index), spare, &strip);
        strip.out = row_at(&op->out, first_row) + head * op->value_size + index * NM_PANEL;
        walk->job->kernels->run_strip(walk->chunk, &values, &strip);
    }
}

static void fill_slot(const Walk *walk) {
    const NmRecur *op = walk->job->op;
    const NmState *slots = &walk->sequence->state;
    const size_t bytes = strip_floats(op) * sizeof(float);
    for (int number = walk->strips.begin; number < walk->strips.end; number++) {
        const int head = value_head_of(op, walk->key_head, number / strips_per_head(op));
        const int index = number % strips_per_head(op);
        float *state = strip_in(op, slots->slot, head, index);
        if (!walk->start) memset(state, 0, bytes);
        else if (slots->source != slots->slot) memcpy(state, strip_in(op, slots->source, head, index), bytes);
    }
}

/* A unit is one part of one key head of one sequence. */
static void recur_task(const void *argument, int begin, int end, void *scratch) {
    const RecurJob *job = argument;
    const NmRecur *op = job->op;
    const int strips = group_of(op) * strips_per_head(op);
    KeyChunk *chunk = scratch;
    chunk->rule = op->rule;
    chunk->key_size = op->key_size;
    chunk->overlaps = (Overlaps){0};
    for (int unit = begin; unit < end; unit++) {
        const int part = unit % job->parts;
        const NmSequence *sequence = &op->step->sequences[unit / job->parts / op->key_heads];
        Walk walk = {.job = job,
                     .sequence = sequence,
                     .key_head = unit / job->parts % op->key_heads,
                     .strips = {range_start(strips, job->parts, part), range_start(strips, job->parts, part + 1)},
                     .start = chunk_start(sequence->state.settled),
                     .chunk = chunk,
                     .spare_strips = (float *)(chunk + 1)};
        fill_slot(&walk);
        for (; walk.start < end_of(sequence); walk.start += CHUNK_TOKENS) run_chunk(&walk);
    }
}

static void update_ring(const NmRecur *op, const NmSequence *sequence, int key_head) {
    const Ring ring = ring_of(op);
    remember_columns(&ring, sequence, query_at(op, key_head), op->key_size);
    remember_columns(&ring, sequence, key_at(op, key_head), op->key_size);
    for (int index = 0; index < group_of(op); index++) {
        const int head = value_head_of(op, key_head, index);
        remember_columns(&ring, sequence, values_at(op, head), op->value_size);
        remember_columns(&ring, sequence, alpha_at(op, head), alphas_per_head(op));
        if (op->rule != NM_MAMBA) remember_columns(&ring, sequence, beta_at(op, head), 1);
    }
}

static void norm_and_gate(const RecurJob *job, int row, int key_head) {
    const NmRecur *op = job->op;
    for (int index = 0; index < group_of(op); index++) {
        const int column = value_head_of(op, key_head, index) * op->value_size;
        float *out = row_at(&op->out, row) + column;
        job->kernels->norm(out, op->norm.weight, op->value_size, op->norm.epsilon, out);
        job->kernels->gate(row_at(&op->gates, row) + column, op->gates_by_silu, op->value_size, out);
    }
}

/* A unit is one key head of one row. A sequence's first row also brings that head's part of the ring up to date. */
static void finish_task(const void *argument, int begin, int end, void *scratch) {
    const RecurJob *job = argument;
    const NmRecur *op = job->op;
    (void)scratch;
    for (int unit = begin; unit < end; unit++) {
        const int row = unit / op->key_heads;
        const NmSequence *sequence = sequence_of(op->step, row);
        if (row == sequence->first_row) update_ring(op, sequence, unit % op->key_heads);
        if (op->norm.weight) norm_and_gate(job, row, unit % op->key_heads);
    }
}

static Needs parts_of_head(const void *argument, int unit) {
    const RecurJob *job = argument;
    const NmRecur *op = job->op;
    const int sequence = sequence_of(op->step, unit / op->key_heads) - op->step->sequences;
    const int head = sequence * op->key_heads + unit % op->key_heads;
    return (Needs){.first = head * job->parts, .count = job->parts, .stride = 1};
}

static int count_parts(const NmRuntime *runtime, const NmRecur *op) {
    const int strips = group_of(op) * strips_per_head(op);
    const int most_strips = THREAD_SCRATCH_BYTES / 2 / (strip_floats(op) * sizeof(float));
    const int for_threads = divide_up(UNITS_PER_THREAD * runtime->threads, op->step->sequence_count * op->key_heads);
    return smaller(strips, larger(for_threads, divide_up(strips, most_strips)));
}

void run_recur(NmRuntime *runtime, const NmRecur *op, NmCounter *counter) {
    const RecurJob job = {.kernels = runtime->kernels, .op = op, .parts = count_parts(runtime, op)};
    const int sequences = op->step->sequence_count;
    const int finished_heads = op->step->rows * op->key_heads;
    Phase phases[] = {
        {recur_task, &job, sequences * op->key_heads * job.parts, .grain = 1},
        {finish_task, &job, finished_heads, .grain = grain_for(runtime, finished_heads, op->key_heads),
         .needs = parts_of_head},
    };
    pool_run_phases(runtime->pool, phases, 2);
    counter->cache_bytes += sequences * state_floats(op) * sizeof(float);
    counter->vector_macs += (op->rule == NM_MAMBA ? 2 : 3) * op->step->rows * state_floats(op);
}
