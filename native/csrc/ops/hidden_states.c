/* Hands a model's last hidden states to the block that predicts later tokens. */
#include "ops/ops.h"

static uint16_t *state_at(const NmHiddenStates *op, const NmSequence *sequence, int position) {
    const size_t page = op->step->pages[sequence->first_page + position / NM_PAGE];
    return op->pages + (page * NM_PAGE + position % NM_PAGE) * op->rows.width;
}

static void keep_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmHiddenStates *op = job->op;
    const int width = op->rows.width;
    (void)scratch;
    for (int index = begin; index < end; index++) {
        const int row = op->only_outputs ? op->step->outputs[index].row : index;
        const NmSequence *sequence = sequence_of(op->step, row);
        uint16_t *state = state_at(op, sequence, position_of(sequence, row));
        const float *values = row_at(&op->rows, index);
        for (int i = 0; i < width; i++) {
            uint32_t bits;
            memcpy(&bits, values + i, sizeof bits);
            state[i] = (bits + 0x8000) >> 16;
        }
    }
}

void run_keep_states(NmRuntime *runtime, const NmHiddenStates *op) {
    run_on_rows(runtime, keep_task, op, *op->rows.count, ROW_GRAIN);
}

/* The first token of a text has no state before it, and gets zeros. */
static void recall_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmHiddenStates *op = job->op;
    const int width = op->rows.width;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        const NmSequence *sequence = sequence_of(op->step, row);
        const int position = position_of(sequence, row);
        float *values = row_at(&op->rows, row);
        if (!position) {
            memset(values, 0, width * sizeof(float));
            continue;
        }
        const uint16_t *state = state_at(op, sequence, position - 1);
        for (int i = 0; i < width; i++) {
            const uint32_t bits = (uint32_t)state[i] << 16;
            memcpy(values + i, &bits, sizeof bits);
        }
    }
}

void run_recall_states(NmRuntime *runtime, const NmHiddenStates *op) {
    run_on_rows(runtime, recall_task, op, op->step->rows, ROW_GRAIN);
}
