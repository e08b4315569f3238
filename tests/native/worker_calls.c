/* Calls between workers, for ThreadSanitizer. It sees only one process, so each worker is a thread here, with a pool of
 * its own.
 *
 * Worker 0 calls worker 1's stage, which calls the shards of workers 0 and 2 while it runs its own. Every shard copies
 * the input, and the stage adds the copies up. Then all three run as a team, which adds up its residual rows several
 * times over. The program prints the number of wrong values. */
#include "kernels/kernels.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORKERS = 3, THREADS = 3, ROWS = 70, WIDTH = 64, STEPS = 100, DEADLINE_SECONDS = 60 };
enum { SHARD_PROGRAM, STAGE_PROGRAM, REPLICA_PROGRAM, PROGRAMS };
enum { EXCHANGES = 3, OPS_PER_EXCHANGE = 3, TEAM_GROWTH = WORKERS * WORKERS * WORKERS };
enum { ENTRY_WORKER = 0, STAGE_WORKER = 1 };

/* The real kernels are slow to compile under ThreadSanitizer, and only this one is needed. */
static void add_scaled(const float *in, float scale, int count, float *out) {
    for (int i = 0; i < count; i++) out[i] += scale * in[i];
}

const Kernels portable_kernels = {.add_scaled = add_scaled};

typedef struct {
    NmRuntime *runtime;
    NmChannel *channel;
    NmProgram *programs[PROGRAMS];
    NmCounter counter;
    float answer[ROWS * WIDTH];
    NmCopy copy;
    NmOp copy_op;
    NmProgram shard;
    pthread_t thread;
} Worker;

/* One worker's part in the team. Its partial results take turns between two buffers. */
typedef struct {
    float residual[ROWS * WIDTH];
    float partials[2][ROWS * WIDTH];
    int32_t peers[WORKERS - 1];
    const float *terms[2][WORKERS];
    NmCopy start, copies[EXCHANGES];
    NmExchange exchanges[EXCHANGES];
    NmSum sums[EXCHANGES];
    NmOp ops[1 + EXCHANGES * OPS_PER_EXCHANGE];
    NmProgram program;
} Replica;

static Worker workers[WORKERS];
static Replica replicas[WORKERS];
static NmStep step = {.epoch = 1};
static float input[ROWS * WIDTH];
static float total[ROWS * WIDTH];

static NmRows rows_of(float *data) { return (NmRows){data, &step.rows, WIDTH, WIDTH}; }

static void *serve(void *argument) {
    Worker *worker = argument;
    nm_channel_serve(worker->channel, worker->runtime);
    return NULL;
}

static void set_up_worker(int index, void *switchboard, bool spin) {
    Worker *worker = &workers[index];
    worker->runtime = nm_runtime_new(NM_PORTABLE, THREADS, NULL, spin);
    worker->channel =
        nm_channel_new(switchboard, WORKERS, index, step.epoch, DEADLINE_SECONDS, worker->programs, PROGRAMS);
    worker->copy = (NmCopy){.in = rows_of(input), .out = rows_of(worker->answer)};
    worker->copy_op = (NmOp){NM_COPY, &worker->copy, &worker->counter};
    worker->shard = (NmProgram){&worker->copy_op, 1};
    worker->programs[SHARD_PROGRAM] = &worker->shard;
}

static void set_up_replica(int index) {
    Replica *replica = &replicas[index];
    NmCounter *counter = &workers[index].counter;
    for (int i = 0; i < WORKERS - 1; i++) replica->peers[i] = (index + 1 + i) % WORKERS;
    for (int buffer = 0; buffer < 2; buffer++)
        for (int i = 0; i < WORKERS; i++) replica->terms[buffer][i] = replicas[i].partials[buffer];

    NmOp *op = replica->ops;
    replica->start = (NmCopy){.in = rows_of(input), .out = rows_of(replica->residual)};
    *op++ = (NmOp){NM_COPY, &replica->start, counter};
    for (int i = 0; i < EXCHANGES; i++) {
        replica->copies[i] = (NmCopy){.in = rows_of(replica->residual), .out = rows_of(replica->partials[i % 2])};
        replica->exchanges[i] = (NmExchange){workers[index].channel,
                                             &step,
                                             replica->peers,
                                             WORKERS - 1,
                                             .number = i,
                                             .is_caller = index == ENTRY_WORKER};
        replica->sums[i] = (NmSum){replica->terms[i % 2], WORKERS, .out = rows_of(replica->residual)};
        *op++ = (NmOp){NM_COPY, &replica->copies[i], counter};
        *op++ = (NmOp){NM_EXCHANGE, &replica->exchanges[i], counter};
        *op++ = (NmOp){NM_SUM, &replica->sums[i], counter};
    }
    replica->program = (NmProgram){replica->ops, op - replica->ops};
    workers[index].programs[REPLICA_PROGRAM] = &replica->program;
}

/* The entry worker calls the other replicas, runs its own, and waits for them. */
static int run_team(void) {
    Worker *leader = &workers[ENTRY_WORKER];
    const NmCall calls[] = {{leader->channel, &step, 1, REPLICA_PROGRAM}, {leader->channel, &step, 2, REPLICA_PROGRAM}};
    const NmOp sends[] = {{NM_SEND, &calls[0], &leader->counter}, {NM_SEND, &calls[1], &leader->counter}};
    const NmOp waits[] = {{NM_WAIT, &calls[0], &leader->counter}, {NM_WAIT, &calls[1], &leader->counter}};
    const NmProgram parts[] = {{sends, 2}, replicas[ENTRY_WORKER].program, {waits, 2}};
    int wrong = 0;
    for (int i = 0; i < 3; i++) wrong += nm_run(leader->runtime, &parts[i]) != NM_OK;
    for (int worker = 0; worker < WORKERS; worker++)
        for (int i = 0; i < step.rows * WIDTH; i++) wrong += replicas[worker].residual[i] != TEAM_GROWTH * input[i];
    return wrong;
}

static int count_wrong_values(const NmProgram *entry) {
    int wrong = 0;
    for (step.number = 1; step.number <= STEPS; step.number++) {
        step.rows = 1 + step.number * 7 % ROWS;
        for (int i = 0; i < step.rows * WIDTH; i++) {
            input[i] = step.number + i;
            total[i] = 0;
        }
        if (nm_run(workers[ENTRY_WORKER].runtime, entry) != NM_OK) wrong++;
        for (int i = 0; i < step.rows * WIDTH; i++)
            if (total[i] != WORKERS * input[i]) wrong++;
        wrong += run_team();
    }
    return wrong;
}

static int run_workers(bool spin) {
    void *switchboard = aligned_alloc(CACHE_LINE, nm_switchboard_bytes(WORKERS));
    memset(switchboard, 0, nm_switchboard_bytes(WORKERS));
    NmAdd sums[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        set_up_worker(i, switchboard, spin);
        set_up_replica(i);
        sums[i] = (NmAdd){.in = rows_of(workers[i].answer), .out = rows_of(total), .scale = 1};
    }

    Worker *stage_worker = &workers[STAGE_WORKER];
    NmCounter *counter = &stage_worker->counter;
    const NmCall first_shard = {stage_worker->channel, &step, 0, SHARD_PROGRAM};
    const NmCall last_shard = {stage_worker->channel, &step, 2, SHARD_PROGRAM};
    const NmOp stage_ops[] = {
        {NM_SEND, &first_shard, counter}, {NM_SEND, &last_shard, counter}, stage_worker->copy_op,
        {NM_WAIT, &first_shard, counter}, {NM_WAIT, &last_shard, counter}, {NM_ADD, &sums[0], counter},
        {NM_ADD, &sums[1], counter},      {NM_ADD, &sums[2], counter}};
    NmProgram stage = {stage_ops, sizeof stage_ops / sizeof *stage_ops};
    stage_worker->programs[STAGE_PROGRAM] = &stage;

    Worker *entry_worker = &workers[ENTRY_WORKER];
    const NmCall stage_call = {entry_worker->channel, &step, STAGE_WORKER, STAGE_PROGRAM};
    const NmOp entry_ops[] = {{NM_SEND, &stage_call, &entry_worker->counter},
                              {NM_WAIT, &stage_call, &entry_worker->counter}};
    const NmProgram entry = {entry_ops, sizeof entry_ops / sizeof *entry_ops};

    for (int i = 1; i < WORKERS; i++) pthread_create(&workers[i].thread, NULL, serve, &workers[i]);
    const int wrong = count_wrong_values(&entry);
    for (int i = 1; i < WORKERS; i++) {
        nm_channel_wake(workers[i].channel);
        pthread_join(workers[i].thread, NULL);
    }

    for (int i = 0; i < WORKERS; i++) {
        nm_channel_free(workers[i].channel);
        nm_runtime_free(workers[i].runtime);
    }
    free(switchboard);
    return wrong;
}

int main(void) {
    const int wrong_when_sleeping = run_workers(false);
    const int wrong_when_spinning = run_workers(true);
    printf("%d\n", wrong_when_sleeping + wrong_when_spinning);
    return 0;
}
