#include "ops/penalties.h"
#include <math.h>

/* DRY's penalty grows no further once a repetition is this much too long, which bounds the search. */
enum { MOST_DRY_EXPONENT = 128 };
#define LARGEST_PENALTY 1e30f

typedef struct {
    const int32_t *tokens;
    int count;
} Recent;

static Recent last_tokens(const NmOutput *output, int window) {
    const int count = larger(0, smaller(window, output->recent_count));
    return (Recent){output->recent + output->recent_count - count, count};
}

static void penalise_tokens(Logits logits, const NmOutput *output, uint16_t *counts) {
    const NmSampling *sampling = &output->sampling;
    const Recent recent = last_tokens(output, sampling->repeat_last_n);
    for (int i = 0; i < recent.count; i++) counts[recent.tokens[i]] = 0;
    for (int i = 0; i < recent.count; i++) counts[recent.tokens[i]]++;
    for (int i = 0; i < recent.count; i++) {
        const int token = recent.tokens[i];
        if (!counts[token]) continue;
        float *logit = &logits.values[token];
        *logit = *logit > 0 ? *logit / sampling->repeat_penalty : *logit * sampling->repeat_penalty;
        *logit -= (counts[token] * sampling->frequency_penalty + sampling->presence_penalty) / logits.scale;
        counts[token] = 0;
    }
}

static bool is_breaker(const NmOutput *output, const NmStep *step, int token) {
    const uint32_t *breakers = (const uint32_t *)step->pages + output->breakers_at;
    return output->breakers_at && breakers[token / MASK_WORD_BITS] >> token % MASK_WORD_BITS & 1;
}

/* Returns how many of the tokens before `position` are the same as the text's last ones, up to `most`. */
static int repeated_length(Recent recent, int position, int most) {
    int length = 0;
    while (length < smaller(most, position) &&
           recent.tokens[position - 1 - length] == recent.tokens[recent.count - 1 - length])
        length++;
    return length;
}

/* DRY penalises a token that would make the text's end a longer repetition of something earlier. A repetition does not
 * reach back over a breaker. */
static void penalise_repetitions(Logits logits, const NmOutput *output, const NmStep *step, uint16_t *lengths) {
    const NmSampling *sampling = &output->sampling;
    const Recent recent = last_tokens(output, sampling->dry_penalty_last_n);
    const int allowed = larger(1, smaller(sampling->dry_allowed_length, NM_MAX_RECENT));
    int most = 0;
    while (most < smaller(recent.count, allowed + MOST_DRY_EXPONENT) &&
           !is_breaker(output, step, recent.tokens[recent.count - 1 - most]))
        most++;

    for (int i = 0; i < recent.count; i++) lengths[recent.tokens[i]] = 0;
    for (int i = 0; i < recent.count; i++)
        lengths[recent.tokens[i]] = larger(lengths[recent.tokens[i]], repeated_length(recent, i, most));
    for (int i = 0; i < recent.count; i++) {
        const int token = recent.tokens[i];
        if (lengths[token] < allowed || is_breaker(output, step, token)) continue;
        const float penalty = sampling->dry_multiplier * powf(sampling->dry_base, lengths[token] - allowed);
        logits.values[token] -= fminf(penalty, LARGEST_PENALTY) / logits.scale;
        lengths[token] = 0;
    }
}

void apply_penalty(NmSampler sampler, Logits logits, const NmOutput *output, const NmStep *step, uint16_t *counts) {
    if (sampler == NM_DRY) penalise_repetitions(logits, output, step, counts);
    else penalise_tokens(logits, output, counts);
}
