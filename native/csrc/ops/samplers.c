#include "ops/samplers.h"
#include "ops/penalties.h"
#include <math.h>

enum { MIROSTAT_TOKENS = 100 }; /* Mirostat 1 estimates the distribution's slope from so many tokens. */

/* Each use of chance has a stream of numbers to itself. */
typedef enum { FOR_DRAWING, FOR_XTC } Stream;

/* Returns output number `index` of a SplitMix64 generator that starts from `state`. */
static uint64_t split_mix(uint64_t state, uint64_t index) {
    uint64_t bits = state + 0x9E3779B97F4A7C15 * (index + 1);
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* Returns a uniform number in [0, 1) that depends on the seed and the position alone. */
static double uniform(const NmOutput *output, Stream stream) {
    const uint64_t bits = split_mix(split_mix(output->sampling.seed, stream), output->position);
    return (bits >> 11) * 0x1p-53;
}

static int index_of_best(Candidates candidates) {
    int best = 0;
    for (int i = 1; i < candidates.count; i++)
        if (candidates.items[i].logit > candidates.items[best].logit) best = i;
    return best;
}

static float peak_of(Candidates candidates) { return candidates.items[index_of_best(candidates)].logit; }

/* Returns the sum of e^(logit - peak). */
static double total_weight(Candidates candidates, float peak) {
    double total = 0;
    for (int i = 0; i < candidates.count; i++) total += expf(candidates.items[i].logit - peak);
    return total;
}

/* Returns what a logit must lose to become a log-probability. */
static float log_total(Candidates candidates) {
    const float peak = peak_of(candidates);
    return peak + log(total_weight(candidates, peak));
}

static Candidates last_of(Candidates candidates, int count) {
    return (Candidates){candidates.items + candidates.count - count, count};
}

static Candidates only_best(Candidates candidates) {
    return (Candidates){candidates.items + index_of_best(candidates), 1};
}

/* If no logit lies between the bounds, the best candidate is kept. */
static Candidates keep_between(Candidates candidates, float least, float most) {
    int kept = 0;
    for (int i = 0; i < candidates.count; i++)
        if (candidates.items[i].logit >= least && candidates.items[i].logit <= most)
            candidates.items[kept++] = candidates.items[i];
    return kept ? (Candidates){candidates.items, kept} : only_best(candidates);
}

/* The result is sorted, with the best candidate last. */
static Candidates sorted_best(Candidates candidates, int count) {
    make_heap(candidates.items, candidates.count);
    for (int kept = 0; kept < count; kept++) pop_largest(candidates.items, candidates.count - kept);
    return last_of(candidates, count);
}

static Candidates keep_top_k(Candidates candidates, int top_k) {
    return top_k > 0 && top_k < candidates.count ? sorted_best(candidates, top_k) : candidates;
}

static Candidates keep_top_p(Candidates candidates, float top_p) {
    const float peak = peak_of(candidates);
    const double total = total_weight(candidates, peak);
    make_heap(candidates.items, candidates.count);
    double mass = 0;
    int kept = 0;
    do {
        mass += expf(pop_largest(candidates.items, candidates.count - kept).logit - peak);
        kept++;
    } while (kept < candidates.count && mass < top_p * total);
    return last_of(candidates, kept);
}

static Candidates keep_within_deviations(Candidates candidates, float deviations) {
    double sum = 0;
    for (int i = 0; i < candidates.count; i++) sum += candidates.items[i].logit;
    double squares = 0;
    for (int i = 0; i < candidates.count; i++) {
        const double distance = candidates.items[i].logit - sum / candidates.count;
        squares += distance * distance;
    }
    return keep_between(candidates, peak_of(candidates) - deviations * sqrt(squares / candidates.count), INFINITY);
}

static void save_logits(Candidates candidates, float *by_token) {
    for (int i = 0; i < candidates.count; i++) by_token[candidates.items[i].token] = candidates.items[i].logit;
}

static void restore_logits(Candidates candidates, const float *by_token) {
    for (int i = 0; i < candidates.count; i++) candidates.items[i].logit = by_token[candidates.items[i].token];
}

/* Keeps the tokens whose surprise is nearest to the entropy, until their probabilities pass `typical_p`. */
static Candidates keep_typical(Candidates candidates, float typical_p, float *by_token) {
    const float offset = log_total(candidates);
    double entropy = 0;
    for (int i = 0; i < candidates.count; i++)
        entropy += expf(candidates.items[i].logit - offset) * (offset - candidates.items[i].logit);

    save_logits(candidates, by_token);
    for (int i = 0; i < candidates.count; i++)
        candidates.items[i].logit = -fabs(offset - candidates.items[i].logit - entropy);
    make_heap(candidates.items, candidates.count);
    double mass = 0;
    int kept = 0;
    do {
        mass += expf(by_token[pop_largest(candidates.items, candidates.count - kept).token] - offset);
        kept++;
    } while (kept < candidates.count && mass <= typical_p);
    restore_logits(last_of(candidates, kept), by_token);
    return last_of(candidates, kept);
}

/* XTC sometimes drops the tokens that reach a threshold of probability, except for the least likely of them. */
static Candidates exclude_top_choices(Candidates candidates, const NmOutput *output) {
    if (uniform(output, FOR_XTC) >= output->sampling.xtc_probability) return candidates;
    const float threshold = log_total(candidates) + logf(output->sampling.xtc_threshold);
    float least_of_top = INFINITY;
    for (int i = 0; i < candidates.count; i++)
        if (candidates.items[i].logit >= threshold) least_of_top = fminf(least_of_top, candidates.items[i].logit);
    return keep_between(candidates, -INFINITY, least_of_top);
}

static Candidates apply_temperature(Candidates candidates, float temperature) {
    if (temperature < GREEDY_TEMPERATURE) return only_best(candidates);
    for (int i = 0; i < candidates.count; i++) candidates.items[i].logit /= temperature;
    return candidates;
}

/* Mirostat 1 fits a Zipf distribution to the best tokens, and keeps as many as give the surprise that it allows. */
static Candidates keep_by_zipf(Candidates candidates, float surprise_limit, int vocabulary) {
    const Candidates best = sorted_best(candidates, smaller(MIROSTAT_TOKENS, candidates.count));
    double products = 0;
    double squares = 0;
    for (int rank = 1; rank < best.count; rank++) {
        const double rank_step = log((rank + 1.0) / rank);
        products += rank_step * (best.items[best.count - rank].logit - best.items[best.count - rank - 1].logit);
        squares += rank_step * rank_step;
    }
    const double slope = products / squares;
    const double count = pow((slope - 1) * exp2(surprise_limit) / (1 - pow(vocabulary, 1 - slope)), 1 / slope);
    return keep_top_k(candidates, fmax(1, fmin(count, candidates.count)));
}

static Candidates apply(NmSampler sampler, Candidates candidates, Logits row, const NmOutput *output) {
    const NmSampling *sampling = &output->sampling;
    switch (sampler) {
    case NM_TOP_N_SIGMA: return keep_within_deviations(candidates, sampling->top_n_sigma);
    case NM_TOP_K: return keep_top_k(candidates, sampling->top_k);
    case NM_TYP_P: return keep_typical(candidates, sampling->typical_p, row.values);
    case NM_TOP_P: return keep_top_p(candidates, sampling->top_p);
    case NM_MIN_P: return keep_between(candidates, peak_of(candidates) + logf(sampling->min_p), INFINITY);
    case NM_XTC: return exclude_top_choices(candidates, output);
    case NM_TEMPERATURE: return apply_temperature(candidates, sampling->temperature);
    case NM_MIROSTAT_1: return keep_by_zipf(candidates, output->surprise_limit, row.count);
    case NM_MIROSTAT_2:
        return keep_between(candidates, log_total(candidates) - output->surprise_limit * (float)M_LN2, INFINITY);
    default: return candidates;
    }
}

static Candidate draw(Candidates candidates, const NmOutput *output) {
    const float peak = peak_of(candidates);
    double left = uniform(output, FOR_DRAWING) * total_weight(candidates, peak);
    for (int i = 0; i < candidates.count - 1; i++) {
        left -= expf(candidates.items[i].logit - peak);
        if (left < 0) return candidates.items[i];
    }
    return candidates.items[candidates.count - 1];
}

int run_samplers(Candidates candidates, int first, Logits row, NmOutput *output, const NmStep *step) {
    const NmSampling *sampling = &output->sampling;
    uint16_t *counts = (uint16_t *)(candidates.items + candidates.count);
    row.scale = 1;
    for (int i = first; i < sampling->chain_length; i++) {
        if (is_penalty(sampling->chain[i])) {
            save_logits(candidates, row.values);
            apply_penalty(sampling->chain[i], row, output, step, counts);
            restore_logits(candidates, row.values);
        } else {
            candidates = apply(sampling->chain[i], candidates, row, output);
        }
    }
    const Candidate chosen = draw(candidates, output);
    if (sampling->mirostat) {
        const float surprise = (log_total(candidates) - chosen.logit) / (float)M_LN2;
        output->surprise_limit -= sampling->mirostat_eta * (surprise - sampling->mirostat_tau);
    }
    return chosen.token;
}
