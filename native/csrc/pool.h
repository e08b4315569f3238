/* Pinned threads that share out a range of units.
 *
 * Each thread works forwards through a part of its own, so that it reads one long stream. Then it
 * takes from the far end of others' parts.
 *
 * The leader waits only for units that were claimed, never for a thread to turn up. A helper that
 * is asleep or descheduled therefore costs its part of the speed and no more. */
#pragma once
#include "base.h"

enum { THREAD_SCRATCH_BYTES = 32 << 20 }; /* address space; only what is touched is memory */

typedef struct Pool Pool;

/* Does units [begin, end). `scratch` belongs to the thread. */
typedef void Task(const void *job, int begin, int end, void *scratch);

Pool *pool_new(int threads, const int *cpus, bool spin);
void pool_free(Pool *pool);

/* The ranges that a task is given shrink towards `grain` units as the work runs out. */
void pool_run(Pool *pool, Task *task, const void *job, int units, int grain);
