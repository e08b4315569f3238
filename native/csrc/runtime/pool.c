#include "runtime/pool.h"
#include "isa/cpu.h"
#include "kernels/prefetch.h"
#include "platform/platform.h"
#include "runtime/imagination.h"
#include "runtime/signal.h"
#include "runtime/stealing.h"
#include <stdalign.h>
#include <stdlib.h>

enum { SPINS_BEFORE_HELPING = 1 << 10, SPINS_BEFORE_YIELD = 1 << 14 };
enum { IDLE_PREFETCH_BYTES = 64 << 10, LINES_BETWEEN_LOOKS = 8 };
enum { NO_JOB = 0 };

/* The pieces of a thread's range that nobody has claimed. If `job` is an earlier one, the whole range is unclaimed. So
 * the leader starts a job without writing to any helper's cache line. */
typedef struct {
    alignas(uint64_t) uint32_t job;
    uint16_t begin, end;
} Unclaimed;

typedef struct {
    alignas(CACHE_LINE) atomic_uint done_pieces; /* This counts over all jobs. */
} Group;

typedef struct {
    alignas(CACHE_LINE) _Atomic Unclaimed unclaimed[MAX_PHASES];
    alignas(CACHE_LINE) Pool *pool;
    Group *group;
    Range group_threads;
    Thread thread;
    void *scratch;
} Member;

/* What a thread must know of a job before it has claimed a piece. By then the job may be over, so it takes a copy. */
typedef struct {
    int32_t threads;
    int32_t pieces[MAX_PHASES];
    Upcoming upcoming;
} Outline;

enum { OUTLINE_WORDS = sizeof(Outline) / sizeof(uint64_t) };

struct Pool {
    /* The leader writes this line for each job. */
    alignas(CACHE_LINE) Signal new_job;
    atomic_uint job; /* This is the job's number, or NO_JOB while the outline changes. */
    _Atomic uint64_t outline[OUTLINE_WORDS];
    const Phase *phases; /* A claim keeps its job alive, so this is read only after claiming. */

    alignas(CACHE_LINE) _Atomic int64_t awake_until_ns;

    /* Only the leader uses these. */
    alignas(CACHE_LINE) uint32_t last_job;
    uint32_t given_pieces; /* This counts over all jobs. */
    uint64_t barriers;
    Upcoming upcoming;
    NmImagination *imagination;

    /* These seldom or never change. */
    alignas(CACHE_LINE) Signal more_threads;
    atomic_int used_threads;
    atomic_bool closing;
    bool spin;
    int threads;
    int started_threads;
    int group_count;
    Group *groups;
    atomic_uint (*finished_in)[MAX_PIECES + 1]; /* For each phase and piece, the last job in which it was finished. */
    uint8_t *scratch;
    Member members[]; /* The first is the leader. */
};

/* One thread's part in one job. */
typedef struct {
    Pool *pool;
    int thread;
    uint32_t job;
    Outline outline;
} Turn;

static void drain(const Turn *turn, int phase, int owner);

static void pause_for(const Pool *pool, unsigned spins) {
    if (pool->spin && spins < SPINS_BEFORE_YIELD) cpu_relax();
    else thread_yield();
}

/* A piece that takes long may belong to a thread that sleeps. So the waiter does whatever is still unclaimed. */
static void await_piece(const Turn *turn, int phase, int piece) {
    const Pool *pool = turn->pool;
    for (unsigned spins = 0; atomic_load(&pool->finished_in[phase][piece]) != turn->job; spins++) {
        if (spins == (pool->spin ? SPINS_BEFORE_HELPING : 0))
            for (int owner = 0; owner < turn->outline.threads; owner++) drain(turn, phase, owner);
        else pause_for(pool, spins);
    }
}

static void await_needs(const Turn *turn, int phase_index, Range units) {
    const Phase *phase = &turn->pool->phases[phase_index];
    const int grain = phase[-1].grain;
    if (phase->prefetch) phase->prefetch(phase->argument, units.begin);
    Needs awaited = {0};
    for (int unit = units.begin; unit < units.end; unit++) {
        const Needs needs = phase->needs(phase->argument, unit);
        if (is_same(needs, awaited)) continue;
        for (int i = 0; i < needs.count; i++)
            await_piece(turn, phase_index - 1, (needs.first + i * needs.stride) / grain);
        awaited = needs;
    }
}

static void run_pieces(const Turn *turn, int phase_index, Range pieces) {
    Pool *pool = turn->pool;
    const Phase *phase = &pool->phases[phase_index];
    const Range units = units_of(phase, pieces);
    if (phase_index > 0) await_needs(turn, phase_index, units);
    phase->task(phase->argument, units.begin, units.end, pool->members[turn->thread].scratch);
    if (phase_index + 1 == MAX_PHASES || !turn->outline.pieces[phase_index + 1]) return;
    for (int piece = pieces.begin; piece < pieces.end; piece++)
        atomic_store_explicit(&pool->finished_in[phase_index][piece], turn->job, memory_order_release);
}

/* Returns an empty range if nothing is left. */
static Range claim(const Turn *turn, int phase, int owner) {
    _Atomic Unclaimed *unclaimed = &turn->pool->members[owner].unclaimed[phase];
    Unclaimed seen = atomic_load(unclaimed);
    while (true) {
        Range left = {seen.begin, seen.end};
        if (seen.job != turn->job) {
            /* While this job is the current one, `seen` cannot be of a later job. */
            if (atomic_load(&turn->pool->job) != turn->job) return (Range){0};
            left = owned_range(turn->outline.pieces[phase], turn->outline.threads, owner);
        }
        if (left.begin == left.end) return left;
        const Range claimed = claim_from(left, owner == turn->thread);
        const Range rest = without_claim(left, claimed);
        if (atomic_compare_exchange_weak(unclaimed, &seen, ((Unclaimed){turn->job, rest.begin, rest.end})))
            return claimed;
    }
}

/* Claims and does pieces of one thread's range, until none is left. */
static void drain(const Turn *turn, int phase, int owner) {
    int done = 0;
    while (true) {
        const Range pieces = claim(turn, phase, owner);
        if (pieces.begin == pieces.end) break;
        run_pieces(turn, phase, pieces);
        done += pieces.end - pieces.begin;
    }
    if (done) atomic_fetch_add(&turn->pool->members[turn->thread].group->done_pieces, done);
}

static void work(const Turn *turn) {
    int victims[MAX_VICTIMS];
    const Range group = turn->pool->members[turn->thread].group_threads;
    const int count = list_victims(turn->thread, group, turn->outline.threads, victims);
    for (int phase = 0; phase < MAX_PHASES && turn->outline.pieces[phase]; phase++)
        for (int i = 0; i < count; i++) drain(turn, phase, victims[i]);
}

static Lookahead own_upcoming(const Turn *turn) {
    const Upcoming upcoming = turn->outline.upcoming;
    if (!upcoming.data) return (Lookahead){0};
    const Range own = owned_range(upcoming.pieces, turn->outline.threads, turn->thread);
    const uint8_t *start = upcoming.data + (size_t)own.begin * upcoming.piece_bytes;
    const size_t bytes = (size_t)(own.end - own.begin) * upcoming.piece_bytes;
    return (Lookahead){start, start + (bytes < IDLE_PREFETCH_BYTES ? bytes : IDLE_PREFETCH_BYTES)};
}

/* ---- A helper ---- */

/* Returns false if there is no job for this thread. */
static bool read_outline(Turn *turn) {
    Pool *pool = turn->pool;
    uint64_t words[OUTLINE_WORDS];
    turn->job = atomic_load(&pool->job);
    for (int i = 0; i < OUTLINE_WORDS; i++) words[i] = atomic_load(&pool->outline[i]);
    memcpy(&turn->outline, words, sizeof words);
    return turn->job != NO_JOB && atomic_load(&pool->job) == turn->job && turn->thread < turn->outline.threads;
}

static void await_job(Pool *pool, unsigned seen) {
    if (pool->spin) {
        do {
            if (signal_spin(&pool->new_job, seen, SPIN_NS)) return;
        } while (now_ns() < atomic_load(&pool->awake_until_ns));
    }
    signal_wait(&pool->new_job, seen, 0, 0);
}

static void *run_helper(void *argument) {
    const Member *member = argument;
    Pool *pool = member->pool;
    Turn turn = {.pool = pool, .thread = member - pool->members};
    while (true) {
        const unsigned seen_jobs = signal_count(&pool->new_job);
        const unsigned seen_threads = signal_count(&pool->more_threads);
        if (atomic_load(&pool->closing)) return NULL;
        if (turn.thread >= atomic_load(&pool->used_threads)) {
            signal_wait(&pool->more_threads, seen_threads, 0, 0);
            continue;
        }
        if (read_outline(&turn)) {
            work(&turn);
            Lookahead lookahead = own_upcoming(&turn);
            while (lookahead.next < lookahead.end && signal_count(&pool->new_job) == seen_jobs)
                fetch_lines(&lookahead, LINES_BETWEEN_LOOKS);
        }
        await_job(pool, seen_jobs);
    }
}

/* ---- The leader ---- */

/* After 2^32 jobs the numbers start again, so nothing may still bear an old one. */
static uint32_t next_job_number(Pool *pool) {
    pool->last_job++;
    if (pool->last_job != NO_JOB) return pool->last_job;
    for (int phase = 0; phase < MAX_PHASES; phase++) {
        for (int i = 0; i < pool->threads; i++) atomic_store(&pool->members[i].unclaimed[phase], (Unclaimed){0});
        for (int piece = 0; piece < MAX_PIECES; piece++) atomic_store(&pool->finished_in[phase][piece], NO_JOB);
    }
    pool->last_job++;
    return pool->last_job;
}

static void publish(Turn *turn, const Phase *phases) {
    Pool *pool = turn->pool;
    uint64_t words[OUTLINE_WORDS];
    memcpy(words, &turn->outline, sizeof words);
    atomic_store_explicit(&pool->job, NO_JOB, memory_order_relaxed);
    turn->job = next_job_number(pool);
    for (int i = 0; i < OUTLINE_WORDS; i++) atomic_store_explicit(&pool->outline[i], words[i], memory_order_release);
    pool->phases = phases;
    atomic_store_explicit(&pool->job, turn->job, memory_order_release);
    signal_raise(&pool->new_job);
}

static bool is_done(const Pool *pool) {
    uint32_t done = 0;
    for (int i = 0; i < pool->group_count; i++) done += atomic_load(&pool->groups[i].done_pieces);
    return done == pool->given_pieces;
}

/* While the leader waits, it goes through every range once, because a whole group may be asleep. */
static void finish_job(const Turn *turn, int phase_count) {
    const int threads = turn->outline.threads;
    for (int range = 0; range < phase_count * threads; range++) {
        if (is_done(turn->pool)) return;
        drain(turn, range / threads, range % threads);
    }
    Lookahead lookahead = own_upcoming(turn);
    for (unsigned spins = 0; !is_done(turn->pool); spins++) {
        if (lookahead.next < lookahead.end) fetch_lines(&lookahead, LINES_BETWEEN_LOOKS);
        else pause_for(turn->pool, spins);
    }
}

void pool_run_phases(Pool *pool, Phase *phases, int count) {
    const int threads = atomic_load_explicit(&pool->used_threads, memory_order_relaxed);
    Turn turn = {.pool = pool, .outline = {.threads = threads, .upcoming = pool->upcoming}};
    int pieces = 0;
    for (int i = 0; i < count; i++) {
        phases[i].grain = larger(phases[i].grain, divide_up(phases[i].units, MAX_PIECES));
        turn.outline.pieces[i] = pieces_of(&phases[i]);
        pieces += turn.outline.pieces[i];
    }
    const int dividing_threads = pool->imagination ? pool->imagination->threads : threads;
    if (pieces <= count || dividing_threads == 1) {
        for (const Phase *phase = phases; phase < phases + count; phase++)
            if (phase->units) phase->task(phase->argument, 0, phase->units, pool->scratch);
        return;
    }

    pool->barriers++;
    if (pool->imagination) {
        imagine_job(pool->imagination, phases, count, pool->scratch);
        return;
    }
    pool->given_pieces += pieces;
    publish(&turn, phases);
    work(&turn);
    finish_job(&turn, count);
}

void pool_use_threads(Pool *pool, int threads) {
    if (atomic_load(&pool->used_threads) == threads) return;
    atomic_store(&pool->used_threads, threads);
    signal_raise(&pool->more_threads);
}

void pool_expect(Pool *pool, Upcoming upcoming) { pool->upcoming = upcoming; }

void pool_stay_awake(Pool *pool, int64_t until_ns) {
    atomic_store_explicit(&pool->awake_until_ns, until_ns, memory_order_relaxed);
}

uint64_t pool_barriers(const Pool *pool) { return pool->barriers; }

void pool_imagine(Pool *pool, NmImagination *imagination) { pool->imagination = imagination; }

int64_t pool_clock(Pool *pool) { return pool->imagination ? imagined_clock(pool->imagination) : now_ns(); }

/* ---- Starting and stopping ---- */

static void form_groups(Pool *pool, const NmCpu *cpus) {
    int begin = 0;
    while (begin < pool->threads) {
        const int limit = smaller(begin + MAX_GROUP_THREADS, pool->threads);
        int end = begin + 1;
        while (end < limit && (!cpus || cpus[end].cache == cpus[begin].cache)) end++;
        for (int i = begin; i < end; i++) {
            pool->members[i].group = &pool->groups[pool->group_count];
            pool->members[i].group_threads = (Range){begin, end};
        }
        pool->group_count++;
        begin = end;
    }
}

static bool start_helpers(Pool *pool, const NmCpu *cpus) {
    for (int i = 1; i < pool->threads; i++) {
        Member *member = &pool->members[i];
        member->pool = pool;
        member->scratch = pool->scratch + (size_t)i * THREAD_SCRATCH_BYTES;
        if (!thread_start(&member->thread, run_helper, member)) return false;
        pool->started_threads++;
        if (cpus) thread_pin(member->thread, cpus[i].number);
    }
    return true;
}

/* The threads' scratch memory comes first, and then the marks of finished pieces. */
static size_t mapped_bytes(const Pool *pool) {
    return (size_t)pool->threads * THREAD_SCRATCH_BYTES + MAX_PHASES * sizeof *pool->finished_in;
}

Pool *pool_new(int threads, const NmCpu *cpus, bool spin) {
    const size_t size = sizeof(Pool) + threads * (sizeof(Member) + sizeof(Group));
    Pool *pool = allocate_aligned(size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->used_threads = threads;
    pool->started_threads = 1;
    pool->spin = spin;
    pool->groups = (Group *)(pool->members + threads);
    pool->scratch = map_sparse(mapped_bytes(pool));
    if (!pool->scratch) {
        free_aligned(pool);
        return NULL;
    }
    pool->finished_in = (void *)(pool->scratch + (size_t)threads * THREAD_SCRATCH_BYTES);
    pool->members[0].scratch = pool->scratch;
    form_groups(pool, cpus);
    if (!start_helpers(pool, cpus)) {
        pool_free(pool);
        return NULL;
    }
    if (cpus) thread_pin(thread_self(), cpus[0].number);
    return pool;
}

void pool_free(Pool *pool) {
    atomic_store(&pool->closing, true);
    signal_raise(&pool->new_job);
    signal_raise(&pool->more_threads);
    for (int i = 1; i < pool->started_threads; i++) thread_join(pool->members[i].thread);
    unmap(pool->scratch, mapped_bytes(pool));
    free_aligned(pool);
}
