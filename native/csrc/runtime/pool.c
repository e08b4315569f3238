#include "runtime/pool.h"
#include "isa/cpu.h"
#include "platform/platform.h"
#include "runtime/signal.h"
#include <stdalign.h>
#include <stdlib.h>

enum { SPINS_BEFORE_YIELD = 1 << 14 };

typedef struct {
    uint32_t begin, end;
} Range;

typedef struct {
    alignas(CACHE_LINE) _Atomic Range unclaimed;
    Pool *pool;
    Thread thread;
    void *scratch;
} Member;

struct Pool {
    alignas(CACHE_LINE) Signal new_job;
    atomic_int grain;
    Task *task;
    const void *job;
    alignas(CACHE_LINE) atomic_int unfinished_units;
    alignas(CACHE_LINE) atomic_bool closing;
    int threads;
    int started_threads;
    bool spin;
    uint8_t *scratch;
    Member members[]; /* The first is the leader. */
};

/* Claims and does half of what `owner` has left, again and again, until nothing is left.
 * A claim that succeeds keeps its job alive, so the job is read only after claiming. */
static void drain(Pool *pool, Member *owner, const Member *self) {
    int done = 0;
    Range left = atomic_load(&owner->unclaimed);
    while (left.begin < left.end) {
        const int available = left.end - left.begin;
        const int grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
        const int count = smaller(available, larger(available / 2, grain));
        const uint32_t begin = owner == self ? left.begin : left.end - count;
        const Range rest = owner == self ? (Range){begin + count, left.end} : (Range){left.begin, begin};
        if (!atomic_compare_exchange_weak(&owner->unclaimed, &left, rest)) continue;
        pool->task(pool->job, begin, begin + count, self->scratch);
        done += count;
        left = atomic_load(&owner->unclaimed);
    }
    if (done) atomic_fetch_sub(&pool->unfinished_units, done);
}

static void work(Pool *pool, const Member *self) {
    const int index = self - pool->members;
    for (int i = 0; i < pool->threads; i++) drain(pool, &pool->members[(index + i) % pool->threads], self);
}

static void *run_helper(void *argument) {
    Member *member = argument;
    Pool *pool = member->pool;
    while (true) {
        const unsigned seen = signal_count(&pool->new_job);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, member);
        signal_wait(&pool->new_job, seen, pool->spin ? SPIN_NS : 0, 0);
    }
}

void pool_run(Pool *pool, Task *task, const void *job, int units, int grain) {
    if (units <= grain || pool->threads == 1) {
        if (units > 0) task(job, 0, units, pool->scratch);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished_units, units, memory_order_relaxed);
    const int owners = smaller(pool->threads, divide_up(units, grain));
    for (int i = 0; i < owners; i++) {
        const Range range = {range_start(units, owners, i), range_start(units, owners, i + 1)};
        atomic_store_explicit(&pool->members[i].unclaimed, range, memory_order_release);
    }
    signal_raise(&pool->new_job);

    work(pool, &pool->members[0]);
    for (unsigned spins = 0; atomic_load(&pool->unfinished_units); spins++) {
        if (pool->spin && spins < SPINS_BEFORE_YIELD) cpu_relax();
        else thread_yield();
    }
}

static bool start_helpers(Pool *pool, const int *cpus) {
    for (int i = 1; i < pool->threads; i++) {
        Member *member = &pool->members[i];
        member->pool = pool;
        member->scratch = pool->scratch + (size_t)i * THREAD_SCRATCH_BYTES;
        if (!thread_start(&member->thread, run_helper, member)) return false;
        pool->started_threads++;
        if (cpus) thread_pin(member->thread, cpus[i]);
    }
    return true;
}

Pool *pool_new(int threads, const int *cpus, bool spin) {
    const size_t size = round_up(sizeof(Pool) + threads * sizeof(Member), CACHE_LINE);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->started_threads = 1;
    pool->spin = spin;
    pool->scratch = map_sparse((size_t)threads * THREAD_SCRATCH_BYTES);
    if (!pool->scratch) {
        free(pool);
        return NULL;
    }
    pool->members[0].scratch = pool->scratch;
    if (!start_helpers(pool, cpus)) {
        pool_free(pool);
        return NULL;
    }
    if (cpus) thread_pin(thread_self(), cpus[0]);
    return pool;
}

void pool_free(Pool *pool) {
    atomic_store(&pool->closing, true);
    signal_raise(&pool->new_job);
    for (int i = 1; i < pool->started_threads; i++) thread_join(pool->members[i].thread);
    unmap(pool->scratch, (size_t)pool->threads * THREAD_SCRATCH_BYTES);
    free(pool);
}
