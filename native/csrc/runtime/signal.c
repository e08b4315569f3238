#include "runtime/signal.h"
#include "isa/cpu.h"
#include "platform/platform.h"

enum { SPINS_PER_CLOCK_READ = 64 };

void signal_raise(Signal *signal) {
    atomic_fetch_add(&signal->count, 1);
    if (atomic_load(&signal->sleepers)) wake_sleepers_on_word(&signal->count, signal->name);
}

bool signal_spin(Signal *signal, unsigned seen, int64_t spin_ns) {
    const int64_t deadline = now_ns() + spin_ns;
    while (now_ns() < deadline)
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            if (signal_count(signal) != seen) return true;
            cpu_relax();
        }
    return false;
}

void signal_wait(Signal *signal, unsigned seen, int64_t spin_ns, int64_t timeout_ns) {
    if (spin_ns && signal_spin(signal, seen, spin_ns)) return;
    release_tiles();
    atomic_fetch_add(&signal->sleepers, 1);
    sleep_on_word(&signal->count, signal->name, seen, timeout_ns);
    atomic_fetch_sub(&signal->sleepers, 1);
}
