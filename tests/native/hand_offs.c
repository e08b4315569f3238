/* For ThreadSanitizer, which sees only one process: each worker is a thread here, with a pool of its own.
 *
 * Worker 0 calls worker 1's stage, which calls shares of workers 0 and 2 while it does its own. Every share
 * copies the input, and the stage adds the copies up. Prints the number of wrong values. */
#include "../../native/csrc/cpu.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORKERS = 3, THREADS = 3, ROWS = 70, WIDTH = 64, STEPS = 100, SHARE = 0, STAGE = 1 };

const char *nm_isa_obstacle(NmIsa isa) { return isa == NM_PORTABLE ? NULL : "not built"; }
const Kernels *kernels_of(NmIsa isa) { return isa == NM_PORTABLE ? &portable_kernels : NULL; }
const TileKernels *tile_kernels_of(NmIsa isa) { return (void)isa, NULL; }
void release_tiles(void) {}

typedef struct {
    NmRuntime *runtime;
    NmChannel *port;
    NmProgram *programs[2];
    NmCounter counter;
    float answer[ROWS * WIDTH];
    pthread_t thread;
} Worker;

static Worker workers[WORKERS];
static NmStep step = {.epoch = 1};
static float input[ROWS * WIDTH], total[ROWS * WIDTH];

static NmRows rows_of(float *data) { return (NmRows){data, &step.rows, WIDTH, WIDTH}; }

static void *serve(void *worker) {
    nm_channel_serve(((Worker *)worker)->port, ((Worker *)worker)->runtime);
    return NULL;
}

static int run_steps(bool spin) {
    void *board = memset(aligned_alloc(64, nm_switchboard_bytes(WORKERS)), 0, nm_switchboard_bytes(WORKERS));
    NmCopy copies[WORKERS];
    NmAdd sums[WORKERS];
    NmCall calls[WORKERS];
    NmOp own[WORKERS];
    NmProgram shares[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        Worker *w = &workers[i];
        w->runtime = nm_runtime_new(NM_PORTABLE, THREADS, NULL, spin);
        w->port = nm_channel_new(board, WORKERS, i, step.epoch, 60, w->programs, 2);
        copies[i] = (NmCopy){rows_of(input), rows_of(w->answer), NULL};
        sums[i] = (NmAdd){rows_of(w->answer), rows_of(total), 1};
        own[i] = (NmOp){NM_COPY, &copies[i], &w->counter};
        shares[i] = (NmProgram){&own[i], 1}, w->programs[SHARE] = &shares[i];
    }
    for (int i = 0; i < WORKERS; i++)
        calls[i] = (NmCall){workers[i == 1 ? 0 : 1].port, &step, i, i == 1 ? STAGE : SHARE};
    NmCounter *first = &workers[0].counter, *second = &workers[1].counter;
    NmOp stage[] = {{NM_SEND, &calls[0], second}, {NM_SEND, &calls[2], second}, own[1],
                    {NM_WAIT, &calls[0], second}, {NM_WAIT, &calls[2], second}, {NM_ADD, &sums[0], second},
                    {NM_ADD, &sums[1], second},   {NM_ADD, &sums[2], second}};
    NmProgram entry = {(NmOp[]){{NM_SEND, &calls[1], first}, {NM_WAIT, &calls[1], first}}, 2};
    workers[1].programs[STAGE] = &(NmProgram){stage, sizeof stage / sizeof *stage};
    for (int i = 1; i < WORKERS; i++) pthread_create(&workers[i].thread, NULL, serve, &workers[i]);

    int wrong = 0;
    for (step.number = 1; step.number <= STEPS; step.number++) {
        step.rows = 1 + step.number * 7 % ROWS;
        for (int i = 0; i < step.rows * WIDTH; i++) input[i] = step.number + i, total[i] = 0;
        wrong += nm_run(workers[0].runtime, &entry) != NM_OK;
        for (int i = 0; i < step.rows * WIDTH; i++) wrong += total[i] != WORKERS * input[i];
    }
    for (int i = 1; i < WORKERS; i++) nm_channel_wake(workers[i].port), pthread_join(workers[i].thread, NULL);
    for (int i = 0; i < WORKERS; i++) nm_channel_free(workers[i].port), nm_runtime_free(workers[i].runtime);
    free(board);
    return wrong;
}

int main(void) { return printf("%d\n", run_steps(false) + run_steps(true)) < 0; }
