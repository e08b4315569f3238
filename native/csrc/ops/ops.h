/* The operations of a program. Each is called on the pool's leader, and divides its work among the threads. */
#pragma once
#include "runtime/runtime.h"

void run_embed(NmRuntime *runtime, const NmEmbed *op);
void run_norm(NmRuntime *runtime, const NmNorm *op);
void run_add(NmRuntime *runtime, const NmAdd *op);
void run_sum(NmRuntime *runtime, const NmSum *op);
void run_scale(NmRuntime *runtime, const NmScale *op);
void run_insert(NmRuntime *runtime, const NmInsert *op);
void run_gelu(NmRuntime *runtime, const NmGelu *op);
void run_soft_cap(NmRuntime *runtime, const NmSoftCap *op);
void run_gate(NmRuntime *runtime, const NmGate *op);
void run_reweigh(NmRuntime *runtime, const NmReweigh *op);
void run_splice(NmRuntime *runtime, const NmSplice *op);
void run_copy(NmRuntime *runtime, const NmCopy *op);
void run_route(NmRuntime *runtime, const NmRouting *op);
void run_scale_routes(const NmScale *op);
void run_rotate(NmRuntime *runtime, const NmRotate *op);
void run_keep_states(NmRuntime *runtime, const NmHiddenStates *op);
void run_recall_states(NmRuntime *runtime, const NmHiddenStates *op);
void run_remember(NmRuntime *runtime, const NmRemember *op);
void run_pool(NmRuntime *runtime, const NmPool *op);
void run_convolve(NmRuntime *runtime, const NmConvolve *op);
void run_ngrams(NmRuntime *runtime, const NmNGrams *op);
void run_merge_streams(NmRuntime *runtime, const NmMergeStreams *op);
void run_update_streams(NmRuntime *runtime, const NmUpdateStreams *op);
void run_match_streams(NmRuntime *runtime, const NmMatchStreams *op);
void run_recur(NmRuntime *runtime, const NmRecur *op, NmCounter *counter);

/* These need shared scratch memory, so they can fail. They add their products to the counter. */
NmStatus run_project(NmRuntime *runtime, const NmProject *op, NmCounter *counter);
NmStatus run_attend(NmRuntime *runtime, const NmAttend *op, NmCounter *counter);
NmStatus run_choose(NmRuntime *runtime, const NmChoose *op, NmCounter *counter);
NmStatus run_experts(NmRuntime *runtime, const NmExperts *op, NmCounter *counter);
NmStatus run_sample(NmRuntime *runtime, const NmSample *op);

/* Returns the weights that threads should fetch while they wait for this operation. */
Upcoming upcoming_weights(const NmProject *op);

/* The job of an operation whose unit of work is one row. */
typedef struct {
    const Kernels *kernels;
    const void *op;
} RowJob;

INLINE void run_on_rows(NmRuntime *runtime, Task *task, const void *op, int rows, int grain) {
    const RowJob job = {.kernels = runtime->kernels, .op = op};
    pool_run(runtime->pool, task, &job, rows, grain);
}

/* Returns the grain that suits a task best, unless that would leave threads idle. */
INLINE int grain_for(const NmRuntime *runtime, int units, int best) {
    return larger(1, smaller(best, units / (4 * runtime->threads)));
}

/* Fewer rows than this are done sooner than another core can fetch them. */
enum { ROW_GRAIN = 8 };
