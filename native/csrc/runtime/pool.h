/* Pinned threads that divide jobs among themselves, as stealing.h says.
 *
 * The thread that calls pool_run is the leader. It waits only for pieces that were claimed, and never for a thread to
 * turn up. A helper that is asleep or descheduled therefore costs its part of the speed and no more.
 *
 * No cache line is written by more than a group's threads and a few thieves. Only the leader looks at every thread. */
#pragma once
#include "runtime/phase.h"

enum { THREAD_SCRATCH_BYTES = 32 << 20 }; /* This is address space. Only what a thread touches becomes memory. */

typedef struct Pool Pool;

/* Takes the arguments of nm_runtime_new, and returns NULL if the system refuses. */
Pool *pool_new(int threads, const NmCpu *cpus, bool spin);
void pool_free(Pool *pool);

/* Returns when all the units of all the phases are done. It may raise their grains. */
void pool_run_phases(Pool *pool, Phase *phases, int count);

INLINE void pool_run(Pool *pool, Task *task, const void *argument, int units, int grain) {
    Phase phase = {.task = task, .argument = argument, .units = units, .grain = grain};
    pool_run_phases(pool, &phase, 1);
}

/* Later jobs go to the first so many threads, and the others sleep. */
void pool_use_threads(Pool *pool, int threads);

/* Weights that a coming job divides into pieces of one size. */
typedef struct {
    const uint8_t *data;
    uint32_t piece_bytes;
    int32_t pieces;
} Upcoming;

/* A thread that has nothing left to do in a job fetches the start of its own range of these weights. */
void pool_expect(Pool *pool, Upcoming upcoming);

/* Helpers that may spin do not go to sleep before this time. */
void pool_stay_awake(Pool *pool, int64_t until_ns);

/* Returns how many jobs the threads have divided. Each ended with a barrier. */
uint64_t pool_barriers(const Pool *pool);

/* With an imagination, the leader does every job alone, and the pool's clock shows how long imagined threads would have
 * taken. Otherwise that clock is now_ns. */
void pool_imagine(Pool *pool, NmImagination *imagination);
int64_t pool_clock(Pool *pool);
