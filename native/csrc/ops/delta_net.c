/* A gated delta-net. Each sequence's recurrent state lies in a slot:
 *
 *   state [value head][size / 32][size][32] | ring [NM_RING] of inputs, each at its position % NM_RING
 *
 * The ring feeds the convolution. It also lets the state lag behind rows that are only draft tokens. The next step goes
 * over the accepted ones again, and nothing ever has to be undone. */
#include "ops/ops.h"
#include <math.h>

enum { SUM_LANES = 8 };
enum { SOFTPLUS_LINEAR_FROM = 20 };

typedef struct {
    const Kernels *kernels;
    const NmDeltaNet *op;
    /* These are each sequence's tokens from where its state is settled, convolved and laid out like the inputs. */
    float *tokens;
    int first_tokens[NM_MAX_OUTPUTS + 1]; /* For each sequence, where its tokens begin. */
} DeltaNetJob;

static int convolved_width(const NmDeltaNet *op) { return (2 * op->key_heads + op->value_heads) * op->head_size; }
static int strip_count(const NmDeltaNet *op) { return op->value_heads * op->head_size / NM_PANEL; }
static size_t state_floats(const NmDeltaNet *op) { return (size_t)op->value_heads * op->head_size * op->head_size; }
static size_t slot_floats(const NmDeltaNet *op) { return state_floats(op) + NM_RING * op->in.stride; }
static float *slot_at(const NmDeltaNet *op, int slot) { return op->slots + slot * slot_floats(op); }

size_t nm_slot_bytes(const NmDeltaNet *op) { return slot_floats(op) * sizeof(float); }

static float *ring_entry(const NmDeltaNet *op, int slot, int position) {
    return slot_at(op, slot) + state_floats(op) + position % NM_RING * op->in.stride;
}

static const float *input_at(const NmDeltaNet *op, const NmSequence *sequence, int position) {
    if (position < sequence->position) return ring_entry(op, sequence->state.source, position);
    return row_at(&op->in, sequence->first_row + position - sequence->position);
}

static void scale_to_length(float *head, int size, float length) {
    float squares[SUM_LANES] = {0};
    for (int i = 0; i < size; i += SUM_LANES)
        for (int lane = 0; lane < SUM_LANES; lane++) squares[lane] += head[i + lane] * head[i + lane];
    float sum = 1e-6f;
    for (int lane = 0; lane < SUM_LANES; lane++) sum += squares[lane];
    for (int i = 0; i < size; i++) head[i] *= length / sqrtf(sum);
}

static float softplus(float value) { return value > SOFTPLUS_LINEAR_FROM ? value : log1pf(expf(value)); }

static int value_heads_per_key(const NmDeltaNet *op) { return op->value_heads / op->key_heads; }

/* Returns value head number `index` of those that go with a key head. */
static int value_head_of(const NmDeltaNet *op, int key_head, int index) {
    return op->is_tiled ? index * op->key_heads + key_head : key_head * value_heads_per_key(op) + index;
}

static int key_head_of(const NmDeltaNet *op, int value_head) {
    return op->is_tiled ? value_head % op->key_heads : value_head / value_heads_per_key(op);
}

/* These return where a head begins in a row of the input. */
static int query_at(const NmDeltaNet *op, int key_head) { return key_head * op->head_size; }
static int key_at(const NmDeltaNet *op, int key_head) { return (op->key_heads + key_head) * op->head_size; }
static int values_at(const NmDeltaNet *op, int head) { return (2 * op->key_heads + head) * op->head_size; }
static int alpha_at(const NmDeltaNet *op, int head) { return convolved_width(op) + head; }
static int beta_at(const NmDeltaNet *op, int head) { return convolved_width(op) + op->value_heads + head; }

/* A token's input, after those of the tokens before it that the convolution sees. */
typedef struct {
    const float *inputs[NM_RING];
    int count;
} Taps;

static void convolve_head(const DeltaNetJob *job, const Taps *taps, int column, float *out) {
    const NmDeltaNet *op = job->op;
    const int width = convolved_width(op);
    const float *inputs[NM_RING];
    for (int tap = 0; tap < taps->count; tap++) inputs[tap] = taps->inputs[tap] + column;
    const float *filter = op->filter + (op->taps - taps->count) * width + column;
    job->kernels->convolve(inputs, filter, taps->count, width, op->head_size, out + column);
}

/* Convolves a key head and its value heads, and normalises the query and the key. The alphas become the factors by
 * which the states decay, and the betas become the fractions of an error that are corrected. */
static void prepare_heads(const DeltaNetJob *job, const Taps *taps, int key_head, float *out) {
    const NmDeltaNet *op = job->op;
    const float *in = taps->inputs[taps->count - 1];
    convolve_head(job, taps, query_at(op, key_head), out);
    convolve_head(job, taps, key_at(op, key_head), out);
    for (int index = 0; index < value_heads_per_key(op); index++) {
        const int head = value_head_of(op, key_head, index);
        convolve_head(job, taps, values_at(op, head), out);
        out[alpha_at(op, head)] = expf(op->rates[head] * softplus(in[alpha_at(op, head)] + op->offsets[head]));
        out[beta_at(op, head)] = 1 / (1 + expf(-in[beta_at(op, head)]));
    }
    scale_to_length(out + query_at(op, key_head), op->head_size, 1 / sqrtf(op->head_size));
    scale_to_length(out + key_at(op, key_head), op->head_size, 1);
}

/* A unit is one key head of one token. */
static void prepare_task(const void *argument, int begin, int end, void *scratch) {
    const DeltaNetJob *job = argument;
    const NmDeltaNet *op = job->op;
    (void)scratch;
    int index = 0;
    for (int unit = begin; unit < end; unit++) {
        const int token = unit / op->key_heads;
        while (token >= job->first_tokens[index + 1]) index++;
        const NmSequence *sequence = &op->step->sequences[index];
        const int position = sequence->state.settled + token - job->first_tokens[index];
        Taps taps;
        taps.count = smaller(op->taps, position + 1);
        for (int tap = 0; tap < taps.count; tap++)
            taps.inputs[tap] = input_at(op, sequence, position + 1 - taps.count + tap);
        prepare_heads(job, &taps, unit % op->key_heads, job->tokens + (size_t)token * op->in.stride);
    }
}

/* Tokens lie too far apart for the CPU's own prefetcher. */
INLINE void prefetch_next_token(const NmDeltaNet *op, const DeltaToken *token, const float *out) {
    enum { LINE_FLOATS = CACHE_LINE / sizeof(float) };
    const int stride = op->in.stride;
    for (int i = 0; i < op->head_size; i += LINE_FLOATS) {
        __builtin_prefetch(token->query + stride + i);
        __builtin_prefetch(token->key + stride + i);
    }
    for (int i = 0; i < NM_PANEL; i += LINE_FLOATS) {
        __builtin_prefetch(token->values + stride + i);
        __builtin_prefetch(out + op->out.stride + i, 1);
    }
}

/* A strip is 32 columns of one head's state. It needs no other strip, and stays in L1 for all the tokens. */
static void run_strip(const DeltaNetJob *job, int sequence_index, int strip, float *scratch) {
    const NmDeltaNet *op = job->op;
    const NmSequence *sequence = &op->step->sequences[sequence_index];
    const NmState *slots = &sequence->state;
    const int size = op->head_size;
    const int head = strip * NM_PANEL / size;
    const int key_head = key_head_of(op, head);

    const int strip_floats = size * NM_PANEL;
    const size_t strip_bytes = strip_floats * sizeof(float);
    float *state = slot_at(op, slots->slot) + strip * strip_floats;
    if (!slots->settled) memset(state, 0, strip_bytes);
    else if (slots->source != slots->slot)
        memcpy(state, slot_at(op, slots->source) + strip * strip_floats, strip_bytes);

    const float *in = job->tokens + (size_t)job->first_tokens[sequence_index] * op->in.stride;
    float discarded[NM_PANEL]; /* Tokens of earlier steps only bring the state up to date. */
    for (int position = slots->settled; position < sequence->position + sequence->rows; position++) {
        if (position == slots->settles) {
            /* The slot keeps the state as it is now, and the later tokens work on a copy. */
            memcpy(scratch, state, strip_bytes);
            state = scratch;
        }
        const DeltaToken token = {.query = in + query_at(op, key_head),
                                  .key = in + key_at(op, key_head),
                                  .values = in + values_at(op, 0) + strip * NM_PANEL,
                                  .decay = in[alpha_at(op, head)],
                                  .beta = in[beta_at(op, head)]};
        const int row = position - sequence->position;
        float *out = row < 0 ? discarded : row_at(&op->out, sequence->first_row + row) + strip * NM_PANEL;
        if (row >= 0 && row + 1 < sequence->rows) prefetch_next_token(op, &token, out);
        job->kernels->delta_rule(state, size, &token, out);
        in += op->in.stride;
    }
}

/* Copies a value head's columns of an input. The first value head of a key head also copies the query and the key. */
static void copy_head(const NmDeltaNet *op, int head, const float *in, float *out) {
    const size_t bytes = op->head_size * sizeof(float);
    const int key_head = key_head_of(op, head);
    memcpy(out + values_at(op, head), in + values_at(op, head), bytes);
    out[alpha_at(op, head)] = in[alpha_at(op, head)];
    out[beta_at(op, head)] = in[beta_at(op, head)];
    if (head != value_head_of(op, key_head, 0)) return;
    memcpy(out + query_at(op, key_head), in + query_at(op, key_head), bytes);
    memcpy(out + key_at(op, key_head), in + key_at(op, key_head), bytes);
}

static void update_ring(const NmDeltaNet *op, const NmSequence *sequence, int head) {
    const int end = sequence->position + sequence->rows;
    const bool changes_slot = sequence->state.source != sequence->state.slot;
    for (int position = larger(0, end - NM_RING); position < end; position++) {
        if (position < sequence->position && !changes_slot) continue;
        copy_head(op, head, input_at(op, sequence, position), ring_entry(op, sequence->state.slot, position));
    }
}

/* A unit is one strip of one sequence. A head's first strip also brings that head's part of the ring up to date. */
static void recurrence_task(const void *argument, int begin, int end, void *scratch) {
    const DeltaNetJob *job = argument;
    const NmDeltaNet *op = job->op;
    for (int unit = begin; unit < end; unit++) {
        const int sequence_index = unit / strip_count(op);
        const int column = unit % strip_count(op) * NM_PANEL;
        if (column % op->head_size == 0) update_ring(op, &op->step->sequences[sequence_index], column / op->head_size);
        run_strip(job, sequence_index, column / NM_PANEL, scratch);
    }
}

static Needs tokens_for_strip(const void *argument, int unit) {
    const DeltaNetJob *job = argument;
    const NmDeltaNet *op = job->op;
    const int *first_token = &job->first_tokens[unit / strip_count(op)];
    const int key_head = key_head_of(op, unit % strip_count(op) * NM_PANEL / op->head_size);
    return (Needs){first_token[0] * op->key_heads + key_head, first_token[1] - first_token[0], op->key_heads};
}

/* A unit is one value head of one row. */
static void norm_and_gate_task(const void *argument, int begin, int end, void *scratch) {
    const DeltaNetJob *job = argument;
    const NmDeltaNet *op = job->op;
    (void)scratch;
    for (int unit = begin; unit < end; unit++) {
        const int row = unit / op->value_heads;
        const int column = unit % op->value_heads * op->head_size;
        float *out = row_at(&op->out, row) + column;
        job->kernels->norm(out, op->norm.weight, op->head_size, op->norm.epsilon, out);
        job->kernels->gate(row_at(&op->gates, row) + column, true, op->head_size, out);
    }
}

static Needs strips_for_head(const void *argument, int unit) {
    const DeltaNetJob *job = argument;
    const NmDeltaNet *op = job->op;
    const int strips = op->head_size / NM_PANEL;
    int index = 0;
    while (index + 1 < op->step->sequence_count && op->step->sequences[index + 1].first_row <= unit / op->value_heads)
        index++;
    return (Needs){.first = index * strip_count(op) + unit % op->value_heads * strips, .count = strips, .stride = 1};
}

NmStatus run_delta_net(NmRuntime *runtime, const NmDeltaNet *op, NmCounter *counter) {
    DeltaNetJob job = {.kernels = runtime->kernels, .op = op};
    const int sequences = op->step->sequence_count;
    int tokens = 0;
    for (int i = 0; i < sequences; i++) {
        const NmSequence *sequence = &op->step->sequences[i];
        tokens += sequence->position + sequence->rows - sequence->state.settled;
        job.first_tokens[i + 1] = tokens;
    }
    job.tokens = (float *)shared_scratch(runtime, (size_t)tokens * op->in.stride * sizeof(float));
    if (!job.tokens) return NM_NO_MEMORY;

    const int prepared_heads = tokens * op->key_heads;
    const int output_heads = op->step->rows * op->value_heads;
    Phase phases[] = {
        {prepare_task, &job, prepared_heads, .grain = grain_for(runtime, prepared_heads, op->key_heads)},
        {recurrence_task, &job, sequences * strip_count(op), .grain = 1, .needs = tokens_for_strip},
        {norm_and_gate_task, &job, output_heads, .grain = grain_for(runtime, output_heads, op->value_heads),
         .needs = strips_for_head},
    };
    pool_run_phases(runtime->pool, phases, op->norm.weight ? 3 : 2);
    counter->cache_bytes += sequences * state_floats(op) * sizeof(float);
    counter->vector_macs += 3 * tokens * state_floats(op);
    return NM_OK;
}
