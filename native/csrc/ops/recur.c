/* A gated delta-net. A slot is
 *
 *   state [value head][size / 32][size][32] | ring [NM_RING] of inputs, each at its position % NM_RING
 *
 * The ring feeds the convolution. It also lets the state lag behind rows that are only guesses: the
 * next step goes over those that were right again, and nothing ever has to be undone. */
#include "ops.h"
#include <math.h>

typedef struct {
    const Kernels *kernels;
    const NmDeltaNet *op;
    float *tokens;                  /* each segment's, from where its state is settled, laid out as inputs */
    int firsts[NM_MAX_OUTPUTS + 1]; /* each segment's first token */
} Job;

static int convolved(const NmDeltaNet *op) { return (2 * op->key_heads + op->value_heads) * op->head_size; }
static int strips(const NmDeltaNet *op) { return op->value_heads * op->head_size / NM_PANEL; }
static size_t state_floats(const NmDeltaNet *op) { return (size_t)op->value_heads * op->head_size * op->head_size; }
static size_t slot_floats(const NmDeltaNet *op) { return state_floats(op) + NM_RING * op->in.stride; }

size_t nm_slot_bytes(const NmDeltaNet *op) { return slot_floats(op) * sizeof(float); }

static float *in_ring(const NmDeltaNet *op, int slot, int position) {
    return op->slots + slot * slot_floats(op) + state_floats(op) + position % NM_RING * op->in.stride;
}

static const float *input_at(const NmDeltaNet *op, const NmSequence *segment, int position) {
    if (position < segment->position) return in_ring(op, segment->state.source, position);
    return row_at(&op->in, segment->first_row + position - segment->position);
}

static void scale_to_length(float *head, int size, float length) {
    float squares[8] = {0}, sum = 1e-6f;
    for (int i = 0; i < size; i += 8)
        for (int lane = 0; lane < 8; lane++) squares[lane] += head[i + lane] * head[i + lane];
    for (int lane = 0; lane < 8; lane++) sum += squares[lane];
    for (int i = 0; i < size; i++) head[i] *= length / sqrtf(sum);
}

/* Alphas become the factors by which the states decay, and betas the parts of an error that are corrected. */
static void prepare_token(const Job *job, const NmSequence *segment, int position, float *out) {
    const NmDeltaNet *op = job->op;
    const int count = convolved(op), taps = smaller(op->taps, position + 1);
    const float *inputs[NM_RING], *gates = input_at(op, segment, position) + count;
    for (int tap = 0; tap < taps; tap++) inputs[tap] = input_at(op, segment, position + 1 - taps + tap);
    job->kernels->convolve(inputs, op->filter + (op->taps - taps) * count, taps, count, count, out);
    for (int head = 0; head < 2 * op->key_heads; head++)
        scale_to_length(out + head * op->head_size, op->head_size, head < op->key_heads ? 1 / sqrtf(op->head_size) : 1);
    for (int head = 0; head < op->value_heads; head++) {
        float alpha = gates[head] + op->offsets[head];
        out[count + head] = expf(op->rates[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));
        out[count + op->value_heads + head] = 1 / (1 + expf(-gates[op->value_heads + head]));
    }
}

static void prepare_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    (void)scratch;
    for (int token = begin, s = 0; token < end; token++) {
        while (token >= job->firsts[s + 1]) s++;
        const NmSequence *segment = &job->op->step->sequences[s];
        prepare_token(job, segment, segment->state.settled + token - job->firsts[s],
                      job->tokens + (size_t)token * job->op->in.stride);
    }
}

/* Tokens lie too far apart for the CPU to see this coming. */
INLINE void prefetch_next(const NmDeltaNet *op, const DeltaToken *token, const float *out) {
    const int stride = op->in.stride, line = CACHE_LINE / sizeof(float);
    for (int i = 0; i < op->head_size; i += line)
        __builtin_prefetch(token->query + stride + i), __builtin_prefetch(token->key + stride + i);
    for (int i = 0; i < NM_PANEL; i += line)
        __builtin_prefetch(token->values + stride + i), __builtin_prefetch(out + op->out.stride + i, 1);
}

/* A strip is 32 columns of one head's state. It needs no other, and stays in L1 for all the tokens. */
static void run_strip(const Job *job, int s, int strip, float *scratch) {
    const NmDeltaNet *op = job->op;
    const NmSequence *segment = &op->step->sequences[s];
    const NmState *own = &segment->state;
    const int size = op->head_size, head = strip * NM_PANEL / size, count = convolved(op), floats = size * NM_PANEL;
    const int key_head = op->is_tiled ? head % op->key_heads : head / (op->value_heads / op->key_heads);
    float *state = op->slots + own->slot * slot_floats(op) + strip * floats, unused[NM_PANEL];
    if (!own->settled) memset(state, 0, floats * sizeof(float));
    else if (own->source != own->slot)
        memcpy(state, op->slots + own->source * slot_floats(op) + strip * floats, floats * sizeof(float));

    const float *in = job->tokens + (size_t)job->firsts[s] * op->in.stride;
    for (int position = own->settled; position < segment->position + segment->rows; position++, in += op->in.stride) {
        const int row = position - segment->position;
        if (position == own->settles) state = memcpy(scratch, state, floats * sizeof(float));
        DeltaToken token = {in + key_head * size, in + (op->key_heads + key_head) * size,
                            in + 2 * op->key_heads * size + strip * NM_PANEL, in[count + head],
                            in[count + op->value_heads + head]};
        float *out = row < 0 ? unused : row_at(&op->out, segment->first_row + row) + strip * NM_PANEL;
        if (row >= 0 && row + 1 < segment->rows) prefetch_next(op, &token, out);
        job->kernels->learn(state, size, &token, out);
    }
}

static void remember(const NmDeltaNet *op, const NmSequence *segment) {
    const int end = segment->position + segment->rows;
    for (int position = larger(0, end - NM_RING); position < end; position++)
        if (position >= segment->position || segment->state.source != segment->state.slot)
            memcpy(in_ring(op, segment->state.slot, position), input_at(op, segment, position),
                   op->in.stride * sizeof(float));
}

/* Each segment has a unit for each strip, and one for its ring. */
static void run_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const int units = strips(job->op) + 1;
    for (int unit = begin; unit < end; unit++)
        if (unit % units) run_strip(job, unit / units, unit % units - 1, scratch);
        else remember(job->op, &job->op->step->sequences[unit / units]);
}

NmStatus recur(NmRuntime *runtime, const NmDeltaNet *op, NmCounter *counter) {
    Job job = {runtime->kernels, op, NULL, {0}};
    const int count = op->step->sequence_count;
    for (int s = 0; s < count; s++) {
        const NmSequence *segment = &op->step->sequences[s];
        job.firsts[s + 1] = job.firsts[s] + segment->position + segment->rows - segment->state.settled;
    }
    job.tokens = (float *)shared_scratch(runtime, (size_t)job.firsts[count] * op->in.stride * sizeof(float));
    if (!job.tokens) return NM_NO_MEMORY;
    pool_run(runtime->pool, prepare_task, &job, job.firsts[count], 1);
    pool_run(runtime->pool, run_task, &job, count * (strips(op) + 1), 1);
    counter->cache_bytes += count * state_floats(op) * sizeof(float);
    counter->vector_macs += 3 * job.firsts[count] * state_floats(op);
    return NM_OK;
}
