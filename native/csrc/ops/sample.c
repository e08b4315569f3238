/* Turns logits into a sampled token, or into a given token's log-probability.
 * Sampling has llama.cpp's order: biases, penalties, top-k, top-p, min-p, and then temperature. */
#include "ops/ops.h"
#include <math.h>

enum { STRETCH = 256 };       /* So many logits are skipped together when their maximum is too low. */
enum { NEGLIGIBLE_LOG = 24 }; /* A million tokens that are this far below the best have 4e-5 of the mass. */
enum { MASK_WORD_BITS = 32 };
enum { NO_TOKEN = -1 };
enum { STRETCHES_IN_PIECE = 16 };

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

static void swap(Candidate *first, Candidate *second) {
    const Candidate moved = *first;
    *first = *second;
    *second = moved;
}

static void sift_down(Candidate *heap, int count, int parent) {
    while (2 * parent + 1 < count) {
        int child = 2 * parent + 1;
        if (child + 1 < count && heap[child + 1].logit > heap[child].logit) child++;
        if (!(heap[child].logit > heap[parent].logit)) return;
        swap(&heap[parent], &heap[child]);
        parent = child;
    }
}

static void make_heap(Candidate *heap, int count) {
    for (int parent = count / 2 - 1; parent >= 0; parent--) sift_down(heap, count, parent);
}

/* Moves the largest candidate to heap[count - 1], and leaves a heap before it. */
static Candidate pop_largest(Candidate *heap, int count) {
    swap(&heap[0], &heap[count - 1]);
    sift_down(heap, count - 1, 0);
    return heap[count - 1];
}

/* Returns output number `index` of a SplitMix64 generator that starts from `state`. */
static uint64_t split_mix(uint64_t state, uint64_t index) {
    uint64_t bits = state + 0x9E3779B97F4A7C15 * (index + 1);
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* Returns a uniform number in [0, 1) that depends on the seed and the position alone. */
static double uniform(uint64_t seed, int position) {
    const uint64_t bits = split_mix(split_mix(seed, 0), position);
    return (bits >> 11) * 0x1p-53;
}

static void apply_biases(Logits logits, const NmOutput *output) {
    for (int i = 0; i < output->bias_count; i++)
        logits.values[output->biases[i].token] += output->biases[i].value / logits.scale;
}

/* `counts` has room for the vocabulary. Only the recent tokens' entries are touched. */
static void apply_penalties(Logits logits, const NmOutput *output, uint16_t *counts) {
    const NmSampling *sampling = &output->sampling;
    for (int i = 0; i < output->recent_count; i++) counts[output->recent[i]] = 0;
    for (int i = 0; i < output->recent_count; i++) counts[output->recent[i]]++;
    for (int i = 0; i < output->recent_count; i++) {
        const int token = output->recent[i];
        if (!counts[token]) continue;
        float *logit = &logits.values[token];
        *logit = *logit > 0 ? *logit / sampling->repeat_penalty : *logit * sampling->repeat_penalty;
        *logit -= (counts[token] * sampling->frequency_penalty + sampling->presence_penalty) / logits.scale;
        counts[token] = 0;
    }
}

static void apply_mask(Logits logits, const uint32_t *mask, Range stretches) {
    const int end = smaller(logits.count, stretches.end * STRETCH);
    for (int first = stretches.begin * STRETCH; first < end; first += MASK_WORD_BITS) {
        const uint32_t allowed = mask[first / MASK_WORD_BITS];
        if (allowed == UINT32_MAX) continue;
        for (int bit = 0; bit < smaller(MASK_WORD_BITS, logits.count - first); bit++)
            if (!(allowed >> bit & 1)) logits.values[first + bit] = -INFINITY;
    }
}

static int stretch_count(Logits logits) { return divide_up(logits.count, STRETCH); }

/* Writes the maximum of each of these stretches to its place in `peaks`. */
static void find_peaks(Logits logits, Range stretches, float *peaks) {
    for (int i = stretches.begin; i < stretches.end; i++)
        peaks[i] = logits.kernels->maximum(logits.values + i * STRETCH, smaller(STRETCH, logits.count - i * STRETCH));
}

/* Returns a threshold that at least `top_k` logits reach: the k-th highest of the stretches' maximums. */
static float top_k_threshold(const float *peaks, int stretches, int top_k, Candidate *heap) {
    if (top_k <= 0 || top_k > stretches) return -INFINITY;
    for (int i = 0; i < stretches; i++) heap[i].logit = peaks[i];
    make_heap(heap, stretches);
    for (int popped = 0; popped < top_k - 1; popped++) pop_largest(heap, stretches - popped);
    return heap[0].logit;
}

/* Writes the tokens that reach the threshold, in order, and returns how many they are. */
static int collect_candidates(Logits logits, const float *peaks, float threshold, Candidate *out) {
    int count = 0;
    for (int first = 0; first < logits.count; first += STRETCH) {
        if (!(peaks[first / STRETCH] >= threshold)) continue;
        for (int token = first; token < smaller(first + STRETCH, logits.count); token++)
            if (logits.values[token] >= threshold) out[count++] = (Candidate){logits.values[token], token};
    }
    return count;
}

/* This and keep_top_p move the candidates that they keep to the end of the array, and return how many those are. */
static int keep_top_k(Candidate *candidates, int count, int top_k) {
    make_heap(candidates, count);
    for (int kept = 0; kept < top_k; kept++) pop_largest(candidates, count - kept);
    return top_k;
}

static int keep_top_p(Candidate *candidates, int count, float scale, float peak, float top_p) {
    double total = 0;
    for (int i = 0; i < count; i++) total += expf(scale * (candidates[i].logit - peak));
    make_heap(candidates, count);
    double mass = 0;
    int kept = 0;
    do {
        const Candidate best = pop_largest(candidates, count - kept);
        mass += expf(scale * (best.logit - peak));
        kept++;
    } while (kept < count && mass < top_p * total);
    return kept;
}

/* Applies min-p and the temperature, which replace each candidate's logit by its weight, and draws a token. */
static int draw(Candidate *candidates, int count, float scale, float peak, const NmOutput *output) {
    const NmSampling *sampling = &output->sampling;
    const float log_min_p = logf(sampling->min_p);
    double total = 0;
    for (int i = 0; i < count; i++) {
        const float log_ratio = scale * (candidates[i].logit - peak);
        const float weight = log_ratio >= log_min_p ? expf(log_ratio / sampling->temperature) : 0;
        candidates[i].logit = weight;
        total += weight;
    }
    double left = uniform(sampling->seed, output->position) * total;
    for (int i = 0; i < count - 1; i++) {
        left -= candidates[i].logit;
        if (left < 0) return candidates[i].token;
    }
    return candidates[count - 1].token;
}

/* Sampling has three parts. Only the second passes over all the logits, so threads divide that. */

static void adjust_logits(Logits logits, const NmOutput *output, void *scratch) {
    apply_biases(logits, output);
    apply_penalties(logits, output, scratch);
}

static void mask_and_find_peaks(Logits logits, const NmOutput *output, const NmStep *step, Range stretches,
                                float *peaks) {
    if (output->mask_at) apply_mask(logits, (const uint32_t *)step->pages + output->mask_at, stretches);
    find_peaks(logits, stretches, peaks);
}

/* Returns NO_TOKEN if the logits are not numbers. */
static int choose_token(Logits logits, const NmOutput *output, const float *peaks, void *scratch) {
    const NmSampling *sampling = &output->sampling;
    const int stretches = stretch_count(logits);
    const float peak = logits.kernels->maximum(peaks, stretches);
    if (!isfinite(peak)) return NO_TOKEN;

    Candidate *candidates = scratch;
    float threshold = peak;
    if (sampling->temperature > 0) {
        const float negligible = peak - NEGLIGIBLE_LOG * fmaxf(1, sampling->temperature) / logits.scale;
        threshold = fmaxf(negligible, top_k_threshold(peaks, stretches, sampling->top_k, candidates));
    }
    int count = collect_candidates(logits, peaks, threshold, candidates);
    if (sampling->temperature <= 0) return candidates[0].token;

    Candidate *end = candidates + count;
    if (sampling->top_k > 0 && sampling->top_k < count) count = keep_top_k(end - count, count, sampling->top_k);
    if (sampling->top_p < 1) count = keep_top_p(end - count, count, logits.scale, peak, sampling->top_p);
    return draw(end - count, count, logits.scale, peak, output);
}

/* Returns what a scaled logit must lose to become a log-probability. */
static float log_sum_exp(Logits logits) {
    const float peak = logits.scale * logits.kernels->maximum(logits.values, logits.count);
    return peak + logf(logits.kernels->sum_exp(logits.values, logits.count, logits.scale, peak));
}

static void write_top_logprobs(Logits logits, float log_total, NmOutput *output, Candidate *heap) {
    const int stretches = stretch_count(logits);
    float peaks[stretches];
    find_peaks(logits, (Range){0, stretches}, peaks);
    const float threshold = top_k_threshold(peaks, stretches, output->top_count, heap);
    const int count = collect_candidates(logits, peaks, threshold, heap);
    make_heap(heap, count);
    for (int i = 0; i < smaller(count, output->top_count); i++) {
        const Candidate best = pop_largest(heap, count - i);
        output->top[i] = (NmTokenValue){best.token, logits.scale * best.logit - log_total};
    }
}

/* Samples from a copy, so that the probabilities are the model's own, whatever the request does to the logits. */
static void sample_with_logprobs(Logits logits, NmOutput *output, const NmStep *step, void *scratch) {
    Logits copy = logits;
    copy.values = scratch;
    memcpy(copy.values, logits.values, logits.count * sizeof(float));
    void *rest = copy.values + logits.count;
    float peaks[stretch_count(logits)];
    adjust_logits(copy, output, rest);
    mask_and_find_peaks(copy, output, step, (Range){0, stretch_count(logits)}, peaks);
    output->token = choose_token(copy, output, peaks, rest);
    if (output->token == NO_TOKEN) return;

    const float log_total = log_sum_exp(logits);
    output->logprob = logits.scale * logits.values[output->token] - log_total;
    if (output->top_count) write_top_logprobs(logits, log_total, output, scratch);
}

typedef struct {
    const Kernels *kernels;
    const NmSample *op;
    int stretches; /* Each row has this many. */
    float *peaks;  /* This is [row][stretch]. */
} SampleJob;

static Logits logits_of(const SampleJob *job, int row) {
    return (Logits){job->kernels, row_at(&job->op->logits, row), job->op->logits.width, job->op->scale};
}

/* A row that needs log-probabilities is done whole by one thread, in the last phase. */
static bool only_samples(const NmOutput *output) { return output->target < 0 && !output->wants_logprobs; }

/* A unit is one row. */
static void adjust_task(const void *argument, int begin, int end, void *scratch) {
    const SampleJob *job = argument;
    for (int row = begin; row < end; row++) {
        const NmOutput *output = &job->op->step->outputs[row];
        if (only_samples(output)) adjust_logits(logits_of(job, row), output, scratch);
    }
}

/* A unit is one stretch of one row. */
static void peaks_task(const void *argument, int begin, int end, void *scratch) {
    const SampleJob *job = argument;
    const NmStep *step = job->op->step;
    (void)scratch;
    for (int row = begin / job->stretches; row * job->stretches < end; row++) {
        const int first = row * job->stretches;
        const Range stretches = {larger(0, begin - first), smaller(job->stretches, end - first)};
        if (only_samples(&step->outputs[row]))
            mask_and_find_peaks(logits_of(job, row), &step->outputs[row], step, stretches, job->peaks + first);
    }
}

static Needs row_for_stretch(const void *argument, int unit) {
    const SampleJob *job = argument;
    return (Needs){.first = unit / job->stretches, .count = 1, .stride = 1};
}

/* A unit is one row. */
static void finish_task(const void *argument, int begin, int end, void *scratch) {
    const SampleJob *job = argument;
    for (int row = begin; row < end; row++) {
        NmOutput *output = &job->op->step->outputs[row];
        const Logits logits = logits_of(job, row);
        if (only_samples(output))
            output->token = choose_token(logits, output, job->peaks + row * job->stretches, scratch);
        else if (output->target < 0) sample_with_logprobs(logits, output, job->op->step, scratch);
        else output->logprob = logits.scale * logits.values[output->target] - log_sum_exp(logits);
    }
}

static Needs stretches_for_row(const void *argument, int row) {
    const SampleJob *job = argument;
    return (Needs){.first = row * job->stretches, .count = job->stretches, .stride = 1};
}

NmStatus run_sample(NmRuntime *runtime, const NmSample *op) {
    const int rows = *op->logits.count;
    SampleJob job = {.kernels = runtime->kernels, .op = op, .stretches = divide_up(op->logits.width, STRETCH)};
    job.peaks = (float *)shared_scratch(runtime, rows * job.stretches * sizeof(float));
    if (!job.peaks) return NM_NO_MEMORY;
    Phase phases[] = {
        {adjust_task, &job, rows, .grain = 1},
        {peaks_task, &job, rows * job.stretches, .grain = STRETCHES_IN_PIECE, .needs = row_for_stretch},
        {finish_task, &job, rows, .grain = 1, .needs = stretches_for_row},
    };
    pool_run_phases(runtime->pool, phases, 3);
    return NM_OK;
}
