/* The operations of a program. Each runs on the leader and shares its work out through the pool. */
#pragma once
#include "../runtime.h"

void embed(NmRuntime *runtime, const NmEmbed *op);
void normalise(NmRuntime *runtime, const NmNorm *op);
void add_rows(NmRuntime *runtime, const NmAdd *op);
void gate_rows(NmRuntime *runtime, const NmGate *op);
void splice_rows(NmRuntime *runtime, const NmSplice *op);
void copy_rows(NmRuntime *runtime, const NmCopy *op);
void choose_experts(NmRuntime *runtime, const NmRouting *op);
void pick(NmRuntime *runtime, const NmSample *op);
NmStatus project(NmRuntime *runtime, const NmProject *op, NmCounter *counter);
NmStatus attend(NmRuntime *runtime, const NmAttend *op, NmCounter *counter);
NmStatus recur(NmRuntime *runtime, const NmDeltaNet *op, NmCounter *counter);
NmStatus run_experts(NmRuntime *runtime, const NmExperts *op, NmCounter *counter);
void send_call(const NmCall *call);
NmStatus await_answer(NmRuntime *runtime, const NmCall *call);

/* What most tasks need. */
typedef struct {
    const Kernels *kernels;
    const void *op;
} RowJob;
