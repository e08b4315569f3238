/* From logits to a token, or to a given token's log-probability.
 * Sampling has llama.cpp's order: biases, penalties, top-k, top-p, min-p, then temperature. */
#include "ops.h"
#include <math.h>

enum { STRETCH = 256 };       /* logits that are skipped together when their maximum is too low */
enum { NEGLIGIBLE_LOG = 24 }; /* a million tokens this far below the best have 4e-5 of the mass */

typedef struct {
    float logit;
    int32_t token;
} Candidate;

/* Logits stay unscaled, so that the vocabulary is passed over as few times as possible. */
typedef struct {
    const Kernels *kernels;
    float *values;
    int count;
    float scale;
} Logits;

static void sift_down(Candidate *heap, int count, int at) {
    for (int child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && heap[child + 1].logit > heap[child].logit) child++;
        if (!(heap[child].logit > heap[at].logit)) return;
        Candidate moved = heap[at];
        heap[at] = heap[child], heap[child] = moved;
    }
}

static void make_heap(Candidate *heap, int count) {
    for (int at = count / 2 - 1; at >= 0; at--) sift_down(heap, count, at);
}

/* Moves the largest to heap[count - 1], and leaves a heap before it. */
static Candidate pop(Candidate *heap, int count) {
    Candidate top = heap[0];
    heap[0] = heap[count - 1], heap[count - 1] = top;
    sift_down(heap, count - 1, 0);
    return top;
}

/* Uniform in [0, 1), and a function of seed and position alone (SplitMix64's mixing, twice). */
static double uniform(uint64_t seed, int position) {
    for (int round = 0; round < 2; round++) {
        seed += 0x9E3779B97F4A7C15 * (round ? (uint64_t)position + 1 : 1);
        seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9;
        seed = (seed ^ seed >> 27) * 0x94D049BB133111EB;
        seed ^= seed >> 31;
    }
    return (seed >> 11) * 0x1p-53;
}

static void penalise(Logits logits, const NmOutput *output, uint16_t *counts) {
    const NmSampling *s = &output->sampling;
    for (int i = 0; i < output->recent_count; i++) counts[output->recent[i]] = 0;
    for (int i = 0; i < output->recent_count; i++) counts[output->recent[i]]++;
    for (int i = 0; i < output->recent_count; i++) {
        int token = output->recent[i];
        if (!counts[token]) continue;
        float *logit = &logits.values[token];
        *logit = *logit > 0 ? *logit / s->repeat_penalty : *logit * s->repeat_penalty;
        *logit -= (counts[token] * s->frequency_penalty + s->presence_penalty) / logits.scale;
        counts[token] = 0;
    }
}

static void apply_mask(Logits logits, const uint32_t *mask) {
    for (int first = 0; first < logits.count; first += 32)
        if (mask[first / 32] != UINT32_MAX)
            for (int i = first; i < smaller(first + 32, logits.count); i++)
                if (!(mask[i / 32] >> i % 32 & 1)) logits.values[i] = -INFINITY;
}

/* Returns the highest of them. */
static float find_peaks(Logits logits, float *peaks) {
    int stretches = divide_up(logits.count, STRETCH);
    for (int i = 0; i < stretches; i++)
        peaks[i] = logits.kernels->maximum(logits.values + i * STRETCH, smaller(STRETCH, logits.count - i * STRETCH));
    return logits.kernels->maximum(peaks, stretches);
}

/* The k-th highest of the stretches' maximums: at least k logits reach it. */
static float top_k_floor(const float *peaks, int stretches, int k, Candidate *heap) {
    if (k <= 0 || k > stretches) return -INFINITY;
    for (int i = 0; i < stretches; i++) heap[i].logit = peaks[i];
    make_heap(heap, stretches);
    for (; k > 1; k--) pop(heap, stretches--);
    return heap[0].logit;
}

static int collect(Logits logits, const float *peaks, float floor, Candidate *out) {
    int count = 0;
    for (int first = 0; first < logits.count; first += STRETCH)
        if (peaks[first / STRETCH] >= floor)
            for (int i = first; i < smaller(first + STRETCH, logits.count); i++)
                if (logits.values[i] >= floor) out[count++] = (Candidate){logits.values[i], i};
    return count;
}

/* Each of these narrows the candidates to the end of their array, and returns how many remain. */
static int keep_top_k(Candidate *candidates, int count, int k) {
    make_heap(candidates, count);
    for (int kept = 0; kept < k; kept++) pop(candidates, count - kept);
    return k;
}

static int keep_top_p(Candidate *candidates, int count, float scale, float peak, float top_p) {
    double mass = 0, total = 0;
    for (int i = 0; i < count; i++) total += expf(scale * (candidates[i].logit - peak));
    make_heap(candidates, count);
    int kept = 0;
    do mass += expf(scale * (pop(candidates, count - kept++).logit - peak));
    while (kept < count && mass < top_p * total);
    return kept;
}

static int draw(Candidate *candidates, int count, float scale, float peak, const NmOutput *output) {
    const NmSampling *s = &output->sampling;
    float least = logf(s->min_p);
    double total = 0;
    for (int i = 0; i < count; i++) {
        float below = scale * (candidates[i].logit - peak);
        total += candidates[i].logit = below >= least ? expf(below / s->temperature) : 0;
    }
    double left = uniform(s->seed, output->position) * total;
    for (int i = 0; i < count - 1; i++)
        if ((left -= candidates[i].logit) < 0) return candidates[i].token;
    return candidates[count - 1].token;
}

/* Returns -1 if the logits are not numbers. */
static int sample(Logits logits, const NmOutput *output, const NmStep *step, void *scratch) {
    const NmSampling *s = &output->sampling;
    for (const NmTokenValue *bias = output->biases; bias < output->biases + output->bias_count; bias++)
        logits.values[bias->token] += bias->value / logits.scale;
    penalise(logits, output, scratch);
    if (output->mask_at) apply_mask(logits, (const uint32_t *)step->pages + output->mask_at);
    int stretches = divide_up(logits.count, STRETCH);
    float peaks[stretches], peak = find_peaks(logits, peaks), floor = peak;
    if (!isfinite(peak)) return -1;

    Candidate *candidates = scratch;
    if (s->temperature > 0)
        floor = fmaxf(peak - NEGLIGIBLE_LOG * fmaxf(1, s->temperature) / logits.scale,
                      top_k_floor(peaks, stretches, s->top_k, candidates));
    int count = collect(logits, peaks, floor, candidates);
    if (s->temperature <= 0) return candidates[0].token;

    Candidate *end = candidates + count;
    if (s->top_k > 0 && s->top_k < count) count = keep_top_k(end - count, count, s->top_k);
    if (s->top_p < 1) count = keep_top_p(end - count, count, logits.scale, peak, s->top_p);
    return draw(end - count, count, logits.scale, peak, output);
}

/* What a scaled logit must lose to become a log-probability. */
static float log_total(Logits logits) {
    float peak = logits.scale * logits.kernels->maximum(logits.values, logits.count);
    return peak + logf(logits.kernels->sum_exp(logits.values, logits.count, logits.scale, peak));
}

/* Samples from a copy, so that the probabilities are the model's own, whatever the request does to them. */
static void sample_and_explain(Logits logits, NmOutput *output, const NmStep *step, void *scratch) {
    Logits copy = logits;
    copy.values = memcpy(scratch, logits.values, logits.count * sizeof(float));
    if ((output->token = sample(copy, output, step, copy.values + logits.count)) < 0) return;
    int stretches = divide_up(logits.count, STRETCH);
    float peaks[stretches], total = log_total(logits);
    output->logprob = logits.scale * logits.values[output->token] - total;
    if (!output->top_count) return;
    find_peaks(logits, peaks);
    int count = collect(logits, peaks, top_k_floor(peaks, stretches, output->top_count, scratch), scratch);
    make_heap(scratch, count);
    for (int i = 0; i < smaller(count, output->top_count); i++) {
        Candidate best = pop(scratch, count - i);
        output->top[i] = (NmTokenValue){best.token, logits.scale * best.logit - total};
    }
}

static void pick_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmSample *op = job->op;
    for (int r = begin; r < end; r++) {
        NmOutput *output = &op->step->outputs[r];
        Logits logits = {job->kernels, row_at(&op->logits, r), op->logits.width, op->scale};
        if (output->target >= 0) output->logprob = logits.scale * logits.values[output->target] - log_total(logits);
        else if (output->explains) sample_and_explain(logits, output, op->step, scratch);
        else output->token = sample(logits, output, op->step, scratch);
    }
}

void pick(NmRuntime *runtime, const NmSample *op) {
    pool_run(runtime->pool, pick_task, &(RowJob){runtime->kernels, op}, *op->logits.count, 1);
}
