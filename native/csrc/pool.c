#include "pool.h"
#include "bell.h"
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SPINS_BEFORE_YIELD = 1 << 14 };

typedef struct {
    uint32_t begin, end;
} Range;

typedef struct {
    alignas(CACHE_LINE) _Atomic Range unclaimed;
    Pool *pool;
    pthread_t thread;
    void *scratch;
} Member;

struct Pool {
    alignas(CACHE_LINE) Bell bell;
    atomic_int grain;
    Task *task;
    const void *job;
    alignas(CACHE_LINE) atomic_int unfinished;
    alignas(CACHE_LINE) atomic_bool closing;
    int threads, started;
    bool spin;
    uint8_t *scratch;
    Member members[];
};

/* Does half of what `owner` has left, and again, until nothing is.
 * A claim that succeeds keeps its job alive, so the job is read only after claiming. */
static void drain(Pool *pool, Member *owner, const Member *self) {
    int done = 0;
    for (Range left = atomic_load(&owner->unclaimed); left.begin < left.end;) {
        int count = left.end - left.begin;
        count = smaller(count, larger(count / 2, atomic_load_explicit(&pool->grain, memory_order_relaxed)));
        uint32_t begin = owner == self ? left.begin : left.end - count;
        Range rest = owner == self ? (Range){begin + count, left.end} : (Range){left.begin, begin};
        if (!atomic_compare_exchange_weak(&owner->unclaimed, &left, rest)) continue;
        pool->task(pool->job, begin, begin + count, self->scratch);
        done += count;
        left = atomic_load(&owner->unclaimed);
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void work(Pool *pool, const Member *self) {
    int index = self - pool->members;
    for (int i = 0; i < pool->threads; i++) drain(pool, &pool->members[(index + i) % pool->threads], self);
}

static void *help(void *argument) {
    Member *member = argument;
    Pool *pool = member->pool;
    for (;;) {
        unsigned heard = bell_rings(&pool->bell);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, member);
        bell_wait(&pool->bell, heard, pool->spin * SPIN_NS, 0);
    }
}

void pool_run(Pool *pool, Task *task, const void *job, int units, int grain) {
    if (units <= grain || pool->threads == 1) {
        if (units > 0) task(job, 0, units, pool->scratch);
        return;
    }
    pool->task = task, pool->job = job;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, units, memory_order_relaxed);
    int owners = smaller(pool->threads, divide_up(units, grain));
    for (int i = 0; i < owners; i++) {
        Range part = {part_start(units, owners, i), part_start(units, owners, i + 1)};
        atomic_store_explicit(&pool->members[i].unclaimed, part, memory_order_release);
    }
    bell_ring(&pool->bell);
    work(pool, pool->members);
    for (unsigned spins = 0; atomic_load(&pool->unfinished); spins++)
        if (pool->spin && spins < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
}

/* A refusal leaves the thread unpinned, which is slower but still right. */
static void pin(pthread_t thread, int cpu) {
    cpu_set_t *set = CPU_ALLOC(cpu + 1);
    size_t size = CPU_ALLOC_SIZE(cpu + 1);
    if (!set) return;
    CPU_ZERO_S(size, set);
    CPU_SET_S(cpu, size, set);
    pthread_setaffinity_np(thread, size, set);
    CPU_FREE(set);
}

Pool *pool_new(int threads, const int *cpus, bool spin) {
    size_t size = round_up(sizeof(Pool) + threads * sizeof(Member), CACHE_LINE);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads, pool->spin = spin;
    pool->scratch = mmap(NULL, (size_t)threads * THREAD_SCRATCH_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pool->scratch == MAP_FAILED) {
        free(pool);
        return NULL;
    }
    pool->members[0].scratch = pool->scratch;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        Member *member = &pool->members[pool->started];
        member->pool = pool;
        member->scratch = pool->scratch + (size_t)pool->started * THREAD_SCRATCH_BYTES;
        if (pthread_create(&member->thread, NULL, help, member)) {
            pool_free(pool);
            return NULL;
        }
        if (cpus) pin(member->thread, cpus[pool->started]);
    }
    if (cpus) pin(pthread_self(), cpus[0]);
    return pool;
}

void pool_free(Pool *pool) {
    atomic_store(&pool->closing, true);
    bell_ring(&pool->bell);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    munmap(pool->scratch, (size_t)pool->threads * THREAD_SCRATCH_BYTES);
    free(pool);
}
