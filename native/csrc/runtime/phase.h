/* A job, as a pool takes it.
 *
 * A job has a few phases. A phase has units of work, and a piece is `grain` consecutive units. A piece waits only for
 * the pieces of the phase before that it reads. So all threads meet once for each job, and not once for each phase. */
#pragma once
#include "base.h"

enum { MAX_PHASES = 3 };
enum { MAX_PIECES = 0xFFFF }; /* A phase that would have more pieces gets a larger grain. */

/* Does units [begin, end) of a phase. `scratch` belongs to the thread. */
typedef void Task(const void *argument, int begin, int end, void *scratch);

/* These are `count` units of the phase before, from `first` on and `stride` apart. */
typedef struct {
    int first, count, stride;
} Needs;

typedef struct {
    Task *task;
    const void *argument;
    int units; /* In a job of several phases, each has at least one. */
    int grain;
    Needs (*needs)(const void *argument, int unit); /* Every phase but the first has this. */
    /* If this is set, a thread calls it before it waits for a unit's needs. */
    void (*prefetch)(const void *argument, int unit);
} Phase;

typedef struct {
    int begin, end;
} Range;

INLINE int pieces_of(const Phase *phase) { return divide_up(phase->units, phase->grain); }

INLINE Range units_of(const Phase *phase, Range pieces) {
    return (Range){pieces.begin * phase->grain, smaller(phase->units, pieces.end * phase->grain)};
}

INLINE bool is_same(Needs first, Needs second) {
    return first.first == second.first && first.count == second.count && first.stride == second.stride;
}
