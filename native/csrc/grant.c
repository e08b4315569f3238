/* Feeds each step's sampled tokens to the next step. Done in Python, with caches that a step has just
 * emptied, this would take 1% of a small model's time. */
#include "base.h"

/* Notes the step's token, and says whether the sequence goes on. */
static bool take(const NmFeed *feed, NmOutput *output, int done) {
    if (feed->forced) output->token = feed->forced[done];
    feed->tokens[done] = output->token;
    for (int i = 0; i < feed->stop_count; i++)
        if (output->token == feed->stop_tokens[i]) return false;
    return output->token >= 0;
}

static void remember(NmOutput *output, int window) {
    if (output->recent_count == window)
        memmove(output->recent, output->recent + 1, --output->recent_count * sizeof(int32_t));
    output->recent[output->recent_count++] = output->token;
}

/* In a grant of several steps every sequence samples, so its index is also that of its output. */
static void advance(const NmMultiStep *grant) {
    NmStep *step = grant->step;
    for (int i = 0; i < step->sequence_count; i++) {
        NmOutput *output = &step->outputs[i];
        NmState state = step->sequences[i].state;
        state.source = state.slot, state.settled = smaller(output->position, state.settles);
        step->sequences[i] = (NmSequence){i, 1, output->position++, step->sequences[i].first_page, state};
        step->tokens[i] = output->token, output->row = i;
        if (grant->feeds[i].window) remember(output, grant->feeds[i].window);
    }
    step->rows = step->sequence_count;
}

NmStatus nm_run_steps(NmRuntime *runtime, NmMultiStep *grant, double seconds) {
    NmStep *step = grant->step;
    int64_t until = now_ns() + (int64_t)(seconds * 1e9);
    do {
        if (grant->done) advance(grant);
        step->number = step->number % UINT32_MAX + 1; /* never 0, which no step has had */
        NmStatus status = nm_run(runtime, grant->program);
        if (status != NM_OK) return status;
        for (int i = 0; i < step->output_count; i++)
            if (step->outputs[i].target < 0 && !take(&grant->feeds[i], &step->outputs[i], grant->done))
                grant->is_over = true;
        if (++grant->done == grant->steps || *grant->recalled >= grant->number) grant->is_over = true;
    } while (!grant->is_over && now_ns() < until);
    return NM_OK;
}
