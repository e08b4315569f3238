/* Brings the experts that a step needs from their files into a store's slots, in place of the least used ones. */
#pragma once
#include "ops/dispatch.h"
#include "platform/platform.h"

/* The missing experts come in rounds, each of which fills the staging memory. */
typedef struct {
    NmExpertStore *store;
    NmStoredExpert **missing;
    int count;
    int first, end; /* These of them are being read. */
} Fetch;

/* Notes the experts' use, marks the chunks whose experts are missing, and starts to read those. `missing` must have
 * room for all the operation's experts. Returns false if there is not enough memory. */
bool start_fetch(Dispatch *job, NmStoredExpert **missing, Fetch *fetch);

/* Packs each missing expert as it arrives. */
NmStatus finish_fetch(NmRuntime *runtime, Fetch *fetch);
