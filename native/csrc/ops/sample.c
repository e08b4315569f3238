/* Turns logits into a sampled token, or into a given token's log-probability.
 * Biases and the chain's first penalties change the whole row. The rest of the chain works on candidates. */
#include "ops/ops.h"
#include "ops/penalties.h"
#include "ops/samplers.h"
#include <float.h>
#include <math.h>

enum { STRETCH = 256 };       /* So many logits are skipped together when their maximum is too low. */
enum { NEGLIGIBLE_LOG = 24 }; /* A million tokens that are this far below the best have 4e-5 of the mass. */
enum { NO_TOKEN = -1 };
enum { STRETCHES_IN_PIECE = 16 };

static void apply_biases(Logits logits, const NmOutput *output) {
    for (int i = 0; i < output->bias_count; i++)
        logits.values[output->biases[i].token] += output->biases[i].value / logits.scale;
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

static int leading_penalties(const NmSampling *sampling) {
    int count = 0;
    while (count < sampling->chain_length && is_penalty(sampling->chain[count])) count++;
    return count;
}

/* Returns a logit below which no token can matter to the samplers from number `first` on. */
static float candidate_threshold(Logits logits, const NmSampling *sampling, int first, const float *peaks, float peak,
                                 Candidate *heap) {
    bool best_stays_best = true;
    bool tail_matters = false;
    for (int i = first; i < sampling->chain_length; i++) {
        const NmSampler sampler = sampling->chain[i];
        if (sampler == NM_TEMPERATURE && sampling->temperature < GREEDY_TEMPERATURE && best_stays_best) return peak;
        if (is_penalty(sampler) || sampler == NM_TYP_P || sampler == NM_XTC) best_stays_best = false;
        if (is_penalty(sampler) || sampler == NM_TOP_N_SIGMA || sampler == NM_MIROSTAT_1) tail_matters = true;
    }
    float threshold = tail_matters ? -FLT_MAX : peak - NEGLIGIBLE_LOG * fmaxf(1, sampling->temperature) / logits.scale;
    if (first < sampling->chain_length && sampling->chain[first] == NM_TOP_K)
        threshold = fmaxf(threshold, top_k_threshold(peaks, stretch_count(logits), sampling->top_k, heap));
    return threshold;
}

/* Sampling has three parts. Only the second passes over all the logits, so threads divide that. */

static void adjust_logits(Logits logits, const NmOutput *output, const NmStep *step, void *scratch) {
    apply_biases(logits, output);
    for (int i = 0; i < leading_penalties(&output->sampling); i++)
        apply_penalty(output->sampling.chain[i], logits, output, step, scratch);
}

static void mask_and_find_peaks(Logits logits, const NmOutput *output, const NmStep *step, Range stretches,
                                float *peaks) {
    if (output->mask_at) apply_mask(logits, (const uint32_t *)step->pages + output->mask_at, stretches);
    find_peaks(logits, stretches, peaks);
}

/* Returns NO_TOKEN if the logits are not numbers. */
static int choose_token(Logits logits, NmOutput *output, const NmStep *step, const float *peaks, void *scratch) {
    const float peak = logits.kernels->maximum(peaks, stretch_count(logits));
    if (!isfinite(peak)) return NO_TOKEN;

    const int first = leading_penalties(&output->sampling);
    const float threshold = candidate_threshold(logits, &output->sampling, first, peaks, peak, scratch);
    const Candidates candidates = {scratch, collect_candidates(logits, peaks, threshold, scratch)};
    if (!candidates.count) return NO_TOKEN;
    for (int i = 0; i < candidates.count; i++) candidates.items[i].logit *= logits.scale;
    return run_samplers(candidates, first, logits, output, step);
}

/* Returns what a scaled logit must lose to become a log-probability. */
static float log_sum_exp(Logits logits) {
    const float peak = logits.scale * logits.kernels->maximum(logits.values, logits.count);
    return peak + logf(logits.kernels->sum_exp(logits.values, logits.count, logits.scale, peak));
}

static void write_top_logprobs(Logits logits, float log_total, NmOutput *output, Candidate *heap) {
    const int stretches = stretch_count(logits);
    float peaks[stretches];
    peaks[0] = 0; /* A compiler cannot see that there is always a stretch. */
    find_peaks(logits, (Range){0, stretches}, peaks);
    const float threshold = top_k_threshold(peaks, stretches, output->top_count, heap);
    const int count = collect_candidates(logits, peaks, threshold, heap);
    make_heap(heap, count);
    for (int i = 0; i < smaller(count, output->top_count); i++) {
        const Candidate best = pop_largest(heap, count - i);
        output->top[i] = (NmTokenValue){best.token, logits.scale * best.logit - log_total};
    }
}

/* Returns the logits' `log_sum_exp`. */
static float score(Logits logits, int token, NmOutput *output, void *scratch) {
    const float log_total = log_sum_exp(logits);
    output->logprob = logits.scale * logits.values[token] - log_total;
    if (output->top_count) write_top_logprobs(logits, log_total, output, scratch);
    return log_total;
}

/* Samples from a copy, so that the probabilities are the model's own, whatever the request does to the logits. */
static void sample_with_logprobs(Logits logits, NmOutput *output, const NmSample *op, void *scratch) {
    const NmStep *step = op->step;
    Logits copy = logits;
    copy.values = scratch;
    memcpy(copy.values, logits.values, logits.count * sizeof(float));
    void *rest = copy.values + logits.count;
    float peaks[stretch_count(logits)];
    adjust_logits(copy, output, step, rest);
    mask_and_find_peaks(copy, output, step, (Range){0, stretch_count(logits)}, peaks);
    output->token = choose_token(copy, output, step, peaks, rest);
    if (output->token == NO_TOKEN) return;

    const bool is_on_canvas = output->canvas_temperature > 0;
    if (is_on_canvas) logits.scale /= output->canvas_temperature;
    const float log_total = score(logits, output->token, output, scratch);
    if (is_on_canvas)
        output->entropy = logits.kernels->to_probabilities(logits.values, logits.count, logits.scale, log_total,
                                                           op->probability_scale);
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
        if (only_samples(output)) adjust_logits(logits_of(job, row), output, job->op->step, scratch);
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
            output->token = choose_token(logits, output, job->op->step, job->peaks + row * job->stretches, scratch);
        else if (output->target < 0) sample_with_logprobs(logits, output, job->op, scratch);
        else score(logits, output->target, output, scratch);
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
