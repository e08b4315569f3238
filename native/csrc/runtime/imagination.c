#include "runtime/imagination.h"
#include "platform/platform.h"
#include "runtime/stealing.h"

typedef struct {
    int64_t clock_ns;
    Range unclaimed;
    int victims[MAX_VICTIMS];
    int victim_count;
    int victim; /* The ranges of the victims before this one are empty. */
} ImaginedThread;

/* The pieces of one phase. */
typedef struct {
    const Phase *phase;
    const int64_t *took_ns;
    int64_t *finished_ns;
} Timing;

/* Ends the stretch that is being timed, and returns the least time that it has taken in any run. */
static int64_t end_stretch(NmImagination *imagination) {
    const int64_t now = now_ns();
    int64_t took_ns = now - imagination->stretch_start_ns;
    imagination->stretch_start_ns = now;
    if (imagination->stretches < imagination->capacity) {
        int64_t *best_ns = &imagination->best_ns[imagination->stretches];
        if (*best_ns && *best_ns < took_ns) took_ns = *best_ns;
        *best_ns = took_ns;
    }
    imagination->stretches++;
    return took_ns;
}

int64_t imagined_clock(NmImagination *imagination) {
    if (!imagination->stretch_start_ns) imagination->stretch_start_ns = now_ns();
    const int64_t took_ns = end_stretch(imagination);
    imagination->serial_ns += took_ns;
    imagination->clock_ns += took_ns;
    return imagination->clock_ns;
}

static int64_t ready_at(const Timing *timing, Range pieces) {
    const Phase *phase = timing->phase;
    const Timing *before = timing - 1;
    const Range units = units_of(phase, pieces);
    int64_t ready_ns = 0;
    for (int unit = units.begin; unit < units.end; unit++) {
        const Needs needs = phase->needs(phase->argument, unit);
        for (int i = 0; i < needs.count; i++) {
            const int64_t finished_ns = before->finished_ns[(needs.first + i * needs.stride) / before->phase->grain];
            if (finished_ns > ready_ns) ready_ns = finished_ns;
        }
    }
    return ready_ns;
}

/* Returns the thread that is free first, of those that still have a victim, or NULL. */
static ImaginedThread *next_to_claim(ImaginedThread *threads, int count) {
    ImaginedThread *first = NULL;
    for (ImaginedThread *thread = threads; thread < threads + count; thread++)
        if (thread->victim < thread->victim_count && (!first || thread->clock_ns < first->clock_ns)) first = thread;
    return first;
}

static void claim_and_run(ImaginedThread *thread, ImaginedThread *owner, const Timing *timing) {
    const Range pieces = claim_from(owner->unclaimed, owner == thread);
    owner->unclaimed = without_claim(owner->unclaimed, pieces);
    const int64_t ready_ns = timing->phase->needs ? ready_at(timing, pieces) : 0;
    if (ready_ns > thread->clock_ns) thread->clock_ns = ready_ns;
    for (int piece = pieces.begin; piece < pieces.end; piece++) thread->clock_ns += timing->took_ns[piece];
    for (int piece = pieces.begin; piece < pieces.end; piece++) timing->finished_ns[piece] = thread->clock_ns;
}

static void deal_phase(ImaginedThread *threads, int count, const Timing *timing) {
    for (int i = 0; i < count; i++) {
        threads[i].unclaimed = owned_range(pieces_of(timing->phase), count, i);
        threads[i].victim = 0;
    }
    while (true) {
        ImaginedThread *thread = next_to_claim(threads, count);
        if (!thread) return;
        ImaginedThread *owner = &threads[thread->victims[thread->victim]];
        if (owner->unclaimed.begin == owner->unclaimed.end) thread->victim++;
        else claim_and_run(thread, owner, timing);
    }
}

/* Returns how long the job takes. */
static int64_t deal_job(int thread_count, const Timing *timings, int phase_count) {
    ImaginedThread threads[thread_count];
    for (int i = 0; i < thread_count; i++) {
        const int first = i - i % MAX_GROUP_THREADS;
        threads[i].clock_ns = 0;
        threads[i].victim_count =
            list_victims(i, (Range){first, first + MAX_GROUP_THREADS}, thread_count, threads[i].victims);
    }
    for (int i = 0; i < phase_count; i++) deal_phase(threads, thread_count, &timings[i]);
    int64_t latest_ns = 0;
    for (int i = 0; i < thread_count; i++)
        if (threads[i].clock_ns > latest_ns) latest_ns = threads[i].clock_ns;
    return latest_ns;
}

void imagine_job(NmImagination *imagination, const Phase *phases, int count, void *scratch) {
    int all_pieces = 0;
    for (int i = 0; i < count; i++) all_pieces += pieces_of(&phases[i]);
    int64_t times_ns[2 * all_pieces];
    int64_t *memory = times_ns;
    Timing timings[MAX_PHASES];
    imagined_clock(imagination);
    for (int i = 0; i < count; i++) {
        const int pieces = pieces_of(&phases[i]);
        for (int piece = 0; piece < pieces; piece++) {
            const Range units = units_of(&phases[i], (Range){piece, piece + 1});
            phases[i].task(phases[i].argument, units.begin, units.end, scratch);
            memory[piece] = end_stretch(imagination);
        }
        timings[i] = (Timing){.phase = &phases[i], .took_ns = memory, .finished_ns = memory + pieces};
        memory += 2 * pieces;
    }
    imagination->clock_ns += deal_job(imagination->threads, timings, count);
    imagination->stretch_start_ns = now_ns();
}
