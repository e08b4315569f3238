/* Calls between the workers of one host. A call asks another worker to run one of its programs. */
#pragma once
#include "runtime/runtime.h"

/* A channel knows nothing of operations. Whoever waits on it says how to run the programs that are called meanwhile. */
typedef NmStatus RunProgram(NmRuntime *runtime, const NmProgram *program);

void channel_send(const NmCall *call);

/* Answers other workers' calls until this call has its own answer, and returns the callee's status. */
NmStatus channel_await(NmRuntime *runtime, const NmCall *call, RunProgram *run);

/* Answers calls until nm_channel_wake. */
void channel_serve(NmChannel *channel, NmRuntime *runtime, RunProgram *run);

/* Returns once every peer has come to the same exchange. */
NmStatus channel_exchange(NmRuntime *runtime, const NmExchange *exchange);
