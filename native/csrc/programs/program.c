/* Replays a recorded list of operations. */
#include "isa/cpu.h"
#include "ops/ops.h"
#include "platform/platform.h"
#include "runtime/channel.h"
#include "runtime/signal.h"

static NmStatus run_ops(NmRuntime *runtime, const NmProgram *program);

static NmStatus run_branch(NmRuntime *runtime, const NmBranch *op) {
    return run_ops(runtime, op->step->rows >= op->least ? op->many : op->few);
}

static NmStatus run_callback(const NmCallback *op) {
    release_tiles();
    return op->function();
}

static void run_threads(NmRuntime *runtime, const NmThreads *op) {
    runtime->threads = op->step->rows == 1 ? op->for_one_row : op->for_more_rows;
    pool_use_threads(runtime->pool, runtime->threads);
}

static NmStatus run_op(NmRuntime *runtime, const NmOp *op) {
    switch (op->kind) {
    case NM_PROJECT: return run_project(runtime, op->arguments, op->counter);
    case NM_ATTEND: return run_attend(runtime, op->arguments, op->counter);
    case NM_CHOOSE: return run_choose(runtime, op->arguments, op->counter);
    case NM_EXPERTS: return run_experts(runtime, op->arguments, op->counter);
    case NM_SAMPLE: return run_sample(runtime, op->arguments);
    case NM_WAIT: return channel_await(runtime, op->arguments, nm_run);
    case NM_EXCHANGE: return channel_exchange(runtime, op->arguments);
    case NM_BRANCH: return run_branch(runtime, op->arguments);
    case NM_CALLBACK: return run_callback(op->arguments);
    case NM_SEND: channel_send(op->arguments); break;
    case NM_EMBED: run_embed(runtime, op->arguments); break;
    case NM_NORM: run_norm(runtime, op->arguments); break;
    case NM_ROUTE: run_route(runtime, op->arguments); break;
    case NM_ADD: run_add(runtime, op->arguments); break;
    case NM_SUM: run_sum(runtime, op->arguments); break;
    case NM_SCALE: run_scale(runtime, op->arguments); break;
    case NM_SCALE_ROUTES: run_scale_routes(op->arguments); break;
    case NM_INSERT: run_insert(runtime, op->arguments); break;
    case NM_GELU: run_gelu(runtime, op->arguments); break;
    case NM_SOFT_CAP: run_soft_cap(runtime, op->arguments); break;
    case NM_GATE: run_gate(runtime, op->arguments); break;
    case NM_RECUR: run_recur(runtime, op->arguments, op->counter); break;
    case NM_ROTATE: run_rotate(runtime, op->arguments); break;
    case NM_REMEMBER: run_remember(runtime, op->arguments); break;
    case NM_KEEP_STATES: run_keep_states(runtime, op->arguments); break;
    case NM_RECALL_STATES: run_recall_states(runtime, op->arguments); break;
    case NM_POOL: run_pool(runtime, op->arguments); break;
    case NM_CONVOLVE: run_convolve(runtime, op->arguments); break;
    case NM_NGRAMS: run_ngrams(runtime, op->arguments); break;
    case NM_MERGE_STREAMS: run_merge_streams(runtime, op->arguments); break;
    case NM_UPDATE_STREAMS: run_update_streams(runtime, op->arguments); break;
    case NM_MATCH_STREAMS: run_match_streams(runtime, op->arguments); break;
    case NM_REWEIGH: run_reweigh(runtime, op->arguments); break;
    case NM_SPLICE: run_splice(runtime, op->arguments); break;
    case NM_COPY: run_copy(runtime, op->arguments); break;
    case NM_THREADS: run_threads(runtime, op->arguments); break;
    }
    return NM_OK;
}

/* Tells the pool of the first product of weights from `op` on, and returns that product, or else `end`. */
static const NmOp *expect_next_product(NmRuntime *runtime, const NmOp *op, const NmOp *end) {
    while (op < end && op->kind != NM_PROJECT) op++;
    pool_expect(runtime->pool, op < end ? upcoming_weights(op->arguments) : (Upcoming){0});
    return op;
}

static NmStatus run_ops(NmRuntime *runtime, const NmProgram *program) {
    Pool *pool = runtime->pool;
    const NmOp *end = program->ops + program->count;
    const NmOp *expected = program->ops;
    int64_t started = pool_clock(pool);
    for (const NmOp *op = program->ops; op < end; op++) {
        if (atomic_load(&runtime->stopped)) return NM_STOPPED;
        if (op == expected) expected = expect_next_product(runtime, op + 1, end);
        pool_stay_awake(pool, started + LONGEST_SPIN_NS);
        const uint64_t barriers = pool_barriers(pool);
        const NmStatus status = run_op(runtime, op);
        if (status != NM_OK) return status;
        const int64_t finished = pool_clock(pool);
        op->counter->calls++;
        op->counter->nanoseconds += finished - started;
        op->counter->barriers += pool_barriers(pool) - barriers;
        started = finished;
    }
    return NM_OK;
}

NmStatus nm_run(NmRuntime *runtime, const NmProgram *program) {
    const NmStatus status = run_ops(runtime, program);
    pool_stay_awake(runtime->pool, 0);
    release_tiles();
    return status;
}

void nm_channel_serve(NmChannel *channel, NmRuntime *runtime) { channel_serve(channel, runtime, nm_run); }
