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

/* Convolves a token, and normalises its queries and keys. Its alphas become the factors by which the states decay, and
 * its betas become the fractions of an error that are corrected. */
static void prepare_token(const DeltaNetJob *job, const NmSequence *sequence, int position, float *out) {
    const NmDeltaNet *op = job->op;
    const int width = convolved_width(op);
    const int taps = smaller(op->taps, position + 1);
    const float *inputs[NM_RING];
    for (int tap = 0; tap < taps; tap++) inputs[tap] = input_at(op, sequence, position + 1 - taps + tap);
    job->kernels->convolve(inputs, op->filter + (op->taps - taps) * width, taps, width, width, out);

    for (int head = 0; head < 2 * op->key_heads; head++) {
        const bool is_query = head < op->key_heads;
        scale_to_length(out + head * op->head_size, op->head_size, is_query ? 1 / sqrtf(op->head_size) : 1);
    }

    const float *alphas = input_at(op, sequence, position) + width;
    const float *betas = alphas + op->value_heads;
    for (int head = 0; head < op->value_heads; head++) {
        out[width + head] = expf(op->rates[head] * softplus(alphas[head] + op->offsets[head]));
        out[width + op->value_heads + head] = 1 / (1 + expf(-betas[head]));
    }
}

/* A unit is one token. */
static void prepare_task(const void *argument, int begin, int end, void *scratch) {
    const DeltaNetJob *job = argument;
    (void)scratch;
    int index = 0;
    for (int token = begin; token < end; token++) {
        while (token >= job->first_tokens[index + 1]) index++;
        const NmSequence *sequence = &job->op->step->sequences[index];
        const int position = sequence->state.settled + token - job->first_tokens[index];
        prepare_token(job, sequence, position, job->tokens + (size_t)token * job->op->in.stride);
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
    const int width = convolved_width(op);
    const int head = strip * NM_PANEL / size;
    const int key_head = op->is_tiled ? head % op->key_heads : head / (op->value_heads / op->key_heads);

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
        const DeltaToken token = {.query = in + key_head * size,
                                  .key = in + (op->key_heads + key_head) * size,
                                  .values = in + 2 * op->key_heads * size + strip * NM_PANEL,
                                  .decay = in[width + head],
                                  .beta = in[width + op->value_heads + head]};
        const int row = position - sequence->position;
        float *out = row < 0 ? discarded : row_at(&op->out, sequence->first_row + row) + strip * NM_PANEL;
        if (row >= 0 && row + 1 < sequence->rows) prefetch_next_token(op, &token, out);
        job->kernels->delta_rule(state, size, &token, out);
        in += op->in.stride;
    }
}

static void update_ring(const NmDeltaNet *op, const NmSequence *sequence) {
    const int end = sequence->position + sequence->rows;
    const bool changes_slot = sequence->state.source != sequence->state.slot;
    for (int position = larger(0, end - NM_RING); position < end; position++) {
        if (position < sequence->position && !changes_slot) continue;
        memcpy(ring_entry(op, sequence->state.slot, position), input_at(op, sequence, position),
               op->in.stride * sizeof(float));
    }
}

/* Each sequence has a unit for its ring, and then a unit for each strip. */
static void recurrence_task(const void *argument, int begin, int end, void *scratch) {
    const DeltaNetJob *job = argument;
    const int units_per_sequence = 1 + strip_count(job->op);
    for (int unit = begin; unit < end; unit++) {
        const int sequence_index = unit / units_per_sequence;
        const int strip = unit % units_per_sequence - 1;
        if (strip < 0) update_ring(job->op, &job->op->step->sequences[sequence_index]);
        else run_strip(job, sequence_index, strip, scratch);
    }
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

    pool_run(runtime->pool, prepare_task, &job, tokens, 1);
    pool_run(runtime->pool, recurrence_task, &job, sequences * (1 + strip_count(op)), 1);
    counter->cache_bytes += sequences * state_floats(op) * sizeof(float);
    counter->vector_macs += 3 * tokens * state_floats(op);
    return NM_OK;
}
