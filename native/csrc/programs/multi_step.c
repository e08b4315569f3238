/* Runs a multi-step, in which each step's sampled tokens are the next step's input. Done in Python, with caches that a
 * step has just emptied, this would take 1% of a small model's time. */
#include "platform/platform.h"

/* Records the token of step `index`, and returns whether its sequence goes on. */
static bool record_token(const NmFeed *feed, NmOutput *output, int index) {
    if (feed->forced) output->token = feed->forced[index];
    feed->tokens[index] = output->token;
    for (int i = 0; i < feed->stop_count; i++)
        if (output->token == feed->stop_tokens[i]) return false;
    return output->token >= 0;
}

/* Returns whether every sequence that samples goes on. */
static bool record_tokens(const NmMultiStep *multi_step) {
    NmStep *step = multi_step->step;
    bool all_go_on = true;
    for (int i = 0; i < step->output_count; i++) {
        NmOutput *output = &step->outputs[i];
        if (output->target >= 0) continue;
        if (!record_token(&multi_step->feeds[i], output, multi_step->done)) all_go_on = false;
    }
    return all_go_on;
}

/* Adds the sampled token to those that the penalties see, which are at most `window`. */
static void add_to_recent(NmOutput *output, int window) {
    if (output->recent_count == window) {
        output->recent_count--;
        memmove(output->recent, output->recent + 1, output->recent_count * sizeof(int32_t));
    }
    output->recent[output->recent_count] = output->token;
    output->recent_count++;
}

/* Rewrites the step as the next one, which has one row for each sequence. Where there are several steps, every sequence
 * samples, so its index is also that of its output. */
static void advance(const NmMultiStep *multi_step) {
    NmStep *step = multi_step->step;
    for (int i = 0; i < step->sequence_count; i++) {
        NmSequence *sequence = &step->sequences[i];
        NmOutput *output = &step->outputs[i];
        sequence->first_row = i;
        sequence->rows = 1;
        sequence->position = output->position;
        sequence->state.source = sequence->state.slot;
        sequence->state.settled = smaller(output->position, sequence->state.settles);
        step->tokens[i] = output->token;
        output->row = i;
        output->position++;
        if (multi_step->feeds[i].window) add_to_recent(output, multi_step->feeds[i].window);
    }
    step->rows = step->sequence_count;
    step->has_places = false;
}

NmStatus nm_run_steps(NmRuntime *runtime, NmMultiStep *multi_step, double seconds) {
    NmStep *step = multi_step->step;
    const int64_t deadline = now_ns() + (int64_t)(seconds * 1e9);
    do {
        if (multi_step->done) advance(multi_step);
        step->number = step->number % UINT32_MAX + 1; /* This skips 0, which means that no step has run. */
        const NmStatus status = nm_run(runtime, multi_step->program);
        if (status != NM_OK) return status;

        const bool all_go_on = record_tokens(multi_step);
        multi_step->done++;
        const bool is_interrupted = *multi_step->interrupted >= multi_step->number;
        if (!all_go_on || is_interrupted || multi_step->done == multi_step->steps) multi_step->is_over = true;
    } while (!multi_step->is_over && now_ns() < deadline);
    return NM_OK;
}
