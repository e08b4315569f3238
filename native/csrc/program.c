/* Replays a recorded list of operations. */
#include "cpu.h"
#include "ops/ops.h"

static NmStatus run_ops(NmRuntime *runtime, const NmProgram *program);

static NmStatus branch(NmRuntime *runtime, const NmBranch *op) {
    return run_ops(runtime, op->step->rows >= op->least ? op->many : op->few);
}

static NmStatus call_back(const NmCallback *op) {
    release_tiles();
    return op->function();
}

static NmStatus run_op(NmRuntime *runtime, const NmOp *op) {
    switch (op->kind) {
    case NM_PROJECT: return project(runtime, op->arguments, op->counter);
    case NM_ATTEND: return attend(runtime, op->arguments, op->counter);
    case NM_DELTA_NET: return recur(runtime, op->arguments, op->counter);
    case NM_EXPERTS: return run_experts(runtime, op->arguments, op->counter);
    case NM_WAIT: return await_answer(runtime, op->arguments);
    case NM_BRANCH: return branch(runtime, op->arguments);
    case NM_CALLBACK: return call_back(op->arguments);
    case NM_SEND: send_call(op->arguments); break;
    case NM_EMBED: embed(runtime, op->arguments); break;
    case NM_NORM: normalise(runtime, op->arguments); break;
    case NM_ROUTE: choose_experts(runtime, op->arguments); break;
    case NM_ADD: add_rows(runtime, op->arguments); break;
    case NM_GATE: gate_rows(runtime, op->arguments); break;
    case NM_SPLICE: splice_rows(runtime, op->arguments); break;
    case NM_COPY: copy_rows(runtime, op->arguments); break;
    case NM_SAMPLE: pick(runtime, op->arguments); break;
    }
    return NM_OK;
}

static NmStatus run_ops(NmRuntime *runtime, const NmProgram *program) {
    int64_t started = now_ns();
    for (const NmOp *op = program->ops; op < program->ops + program->count; op++) {
        NmStatus status = atomic_load(&runtime->stopped) ? NM_STOPPED : run_op(runtime, op);
        if (status != NM_OK) return status;
        int64_t finished = now_ns();
        op->counter->calls++, op->counter->nanoseconds += finished - started;
        started = finished;
    }
    return NM_OK;
}

NmStatus nm_run(NmRuntime *runtime, const NmProgram *program) {
    NmStatus status = run_ops(runtime, program);
    release_tiles();
    return status;
}
