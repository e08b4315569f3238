/* Wakes threads, in this process or in another. A waiter spins on a counter briefly, and then sleeps on it.
 *
 * To miss nothing, a waiter reads the count, then looks for work, and then waits for the count to change. */
#pragma once
#include "base.h"
#include <stdatomic.h>

/* This is long enough to bridge the gap between two steps, and short enough that an idle worker sleeps. */
enum { SPIN_NS = 2000000 };

/* The gaps in a long step are long too, and waking a core that has gone to sleep can take a millisecond. */
enum { LONGEST_SPIN_NS = 30000000 };

typedef struct {
    atomic_uint count; /* This counts how often the signal was raised. */
    atomic_uint sleepers;
    _Atomic uint64_t name; /* A signal that other processes raise has one, which its only waiter gives it. */
} Signal;

INLINE unsigned signal_count(Signal *signal) { return atomic_load(&signal->count); }

void signal_raise(Signal *signal);

/* Returns whether the count came to differ from `seen` within this time. */
bool signal_spin(Signal *signal, unsigned seen, int64_t spin_ns);

/* Returns once the count differs from `seen`, or after `timeout_ns` of sleep if that is positive. */
void signal_wait(Signal *signal, unsigned seen, int64_t spin_ns, int64_t timeout_ns);
