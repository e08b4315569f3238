/* Pinned threads that divide a range of units of work among themselves.
 *
 * Each thread works forwards through a range of its own, so that it reads one long stream. Then it steals from the far
 * end of the other threads' ranges.
 *
 * The thread that calls pool_run is the leader. It waits only for units that were claimed, and never for a thread to
 * turn up. A helper that is asleep or descheduled therefore costs its part of the speed and no more. */
#pragma once
#include "base.h"

enum { THREAD_SCRATCH_BYTES = 32 << 20 }; /* This is address space. Only what a thread touches becomes memory. */

typedef struct Pool Pool;

/* Does units [begin, end) of a job. `scratch` belongs to the thread. */
typedef void Task(const void *job, int begin, int end, void *scratch);

/* Takes the arguments of nm_runtime_new, and returns NULL if the system refuses. */
Pool *pool_new(int threads, const int *cpus, bool spin);
void pool_free(Pool *pool);

/* Returns when all the units are done. The ranges that a task is given shrink towards `grain` units as the work runs
 * out. */
void pool_run(Pool *pool, Task *task, const void *job, int units, int grain);
