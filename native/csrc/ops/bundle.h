/* Products of one row are bound by memory. They are held back until there are enough to read side by side.
 *
 * For each of those streams to be a long one, a task cuts its units into `ways` ranges, and takes one unit from each
 * range at every turn:
 *
 *   for (int turn = 0; turn < turns; turn++) for (unit = begin + turn; unit < end; unit += turns) */
#pragma once
#include "kernels/codebooks.h"
#include "ops/operand.h"

typedef struct {
    const NmRuntime *runtime;
    int count;
    Product products[NM_MAX_STREAMS];
} Bundle;

INLINE bool is_bundled(const NmRuntime *runtime, const Operand *operand, const Panel *panel) {
    if (operand->rows > 1 || panel->stride || is_float(panel->type) || is_coded(panel->type)) return false;
    return !is_bf16(format_for(runtime, panel->type));
}

INLINE void bundle_finish(Bundle *bundle) {
    const NmRuntime *runtime = bundle->runtime;
    if (bundle->count) runtime->kernels->multiply_together(bundle->products, bundle->count, runtime->reading.lead);
    bundle->count = 0;
}

/* The tile is ready after bundle_finish. */
INLINE void bundle_multiply(Bundle *bundle, const Operand *operand, const uint8_t *memory, const Panel *panel,
                            float *tile) {
    if (!is_bundled(bundle->runtime, operand, panel)) {
        operand_multiply(bundle->runtime, operand, memory, panel, tile);
        return;
    }
    const Panel *first = &bundle->products[0].panel;
    if (bundle->count && (first->type != panel->type || first->blocks != panel->blocks)) bundle_finish(bundle);
    const uint8_t *in = memory + operand->offsets[format_for(bundle->runtime, panel->type)];
    bundle->products[bundle->count] = (Product){.panel = *panel, .operand = in, .tile = tile};
    bundle->count++;
    if (bundle->count == bundle->runtime->reading.streams) bundle_finish(bundle);
}
