/* Sparse attention. What a token sees is gathered, a span at a time, into pages that the thread owns. Those are then
 * attended to like a short context. In their order, the token sees:
 *
 *   without a cache of entries   the tokens of each chosen entry | the tokens that no entry stands for yet
 *   with one                     the chosen entries themselves   | the tokens of its window */
#pragma once
#include "ops/cache.h"

/* Before this position, a token sees its whole context in the KV cache, so nothing has to be gathered. */
int first_gathering_position(const NmAttend *op);

/* Returns how many tokens and entries the token at this position sees. */
int gathered_count(const NmAttend *op, int position);

/* Fills the first pages of `out`, which has one head, with places [first, end) of what a row sees of a KV head. */
void gather_pages(const Kernels *kernels, const NmAttend *op, int row, int head, int first, int end,
                  const NmCache *out);
