/* Jobs of three phases on pools of many sizes, for ThreadSanitizer.
 *
 * A unit adds up the units of the phase before that it has declared to need. So a piece that starts too soon is a data
 * race, and one that is lost or done twice gives a wrong value. The program prints the number of wrong values. */
#include "kernels/kernels.h"
#include "runtime/pool.h"
#include <stdio.h>

enum { MOST_UNITS = 301, NEEDED_UNITS = 3, STRIDE = 2, JOBS = 40 };

const Kernels portable_kernels = {0}; /* No job here needs a kernel. */

typedef struct {
    const int *in; /* The first phase has none. */
    int *out;
    int units;
} Sums;

static Needs needs_of(const void *argument, int unit) {
    const Sums *sums = argument;
    const int first = (sums->units - 1 - unit) / 2;
    return (Needs){first, smaller(NEEDED_UNITS, divide_up(sums->units - first, STRIDE)), STRIDE};
}

static int value_of(const Sums *sums, int unit) {
    if (!sums->in) return unit + sums->units;
    const Needs needs = needs_of(sums, unit);
    int value = 0;
    for (int i = 0; i < needs.count; i++) value += sums->in[needs.first + i * needs.stride];
    return value;
}

static void sum_task(const void *argument, int begin, int end, void *scratch) {
    const Sums *sums = argument;
    *(int *)scratch = begin; /* Two threads with one scratch would race here. */
    for (int unit = begin; unit < end; unit++) sums->out[unit] += value_of(sums, unit);
}

static int count_wrong_values(Pool *pool, int units, int grain) {
    int values[MAX_PHASES][MOST_UNITS] = {0};
    Sums sums[MAX_PHASES];
    Phase phases[MAX_PHASES];
    for (int i = 0; i < MAX_PHASES; i++) {
        sums[i] = (Sums){.in = i ? values[i - 1] : NULL, .out = values[i], .units = units};
        phases[i] = (Phase){sum_task, &sums[i], units, .grain = grain + i, .needs = i ? needs_of : NULL};
    }
    pool_run_phases(pool, phases, MAX_PHASES);

    int wrong = 0;
    for (int i = 0; i < MAX_PHASES; i++)
        for (int unit = 0; unit < units; unit++) wrong += values[i][unit] != value_of(&sums[i], unit);
    return wrong;
}

static int run_jobs(int threads, bool spin) {
    Pool *pool = pool_new(threads, NULL, spin);
    int wrong = 0;
    for (int job = 0; job < JOBS; job++) {
        pool_use_threads(pool, job % 5 ? threads : divide_up(threads, 2));
        wrong += count_wrong_values(pool, 1 + job * 97 % MOST_UNITS, 1 + job % 3);
    }
    pool_free(pool);
    return wrong;
}

int main(void) {
    const int thread_counts[] = {1, 3, 7, 64, 200};
    int wrong = run_jobs(2, true) + run_jobs(3, true);
    for (size_t i = 0; i < sizeof thread_counts / sizeof *thread_counts; i++)
        wrong += run_jobs(thread_counts[i], false);
    printf("%d\n", wrong);
    return 0;
}
