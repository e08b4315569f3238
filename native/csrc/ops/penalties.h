/* The samplers that lower the logits of tokens for what the text has said recently. */
#pragma once
#include "ops/candidates.h"

INLINE bool is_penalty(NmSampler sampler) { return sampler == NM_PENALTIES || sampler == NM_DRY; }

/* `counts` has room for the vocabulary. Only the recent tokens' entries are touched. */
void apply_penalty(NmSampler sampler, Logits logits, const NmOutput *output, const NmStep *step, uint16_t *counts);
