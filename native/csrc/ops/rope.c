#include "ops/rope.h"
#include "ops/ops.h"
#include <math.h>

void fill_angles(const NmRope *rope, int position, float *angles) {
    const int size = rope->size;
    for (int pair = 0; pair < size / 2; pair++) {
        const int first = rope->adjacent ? 2 * pair : pair;
        const int second = rope->adjacent ? first + 1 : first + size / 2;
        const float angle = position * rope->frequencies[pair];
        const float sine = sinf(angle) * rope->magnitude;
        const float cosine = cosf(angle) * rope->magnitude;
        angles[first] = cosine;
        angles[second] = cosine;
        angles[size + first] = -sine;
        angles[size + second] = sine;
    }
}

typedef struct {
    const NmStep *step;
    const NmRope *rope;
} AnglesJob;

/* A unit is one row. */
static void angles_task(const void *argument, int begin, int end, void *scratch) {
    const AnglesJob *job = argument;
    (void)scratch;
    for (int row = begin; row < end; row++)
        fill_angles(job->rope, position_of(sequence_of(job->step, row), row), angles_of(job->rope, row));
}

void update_angles(NmRuntime *runtime, const NmStep *step, NmRope *rope) {
    const AnglesJob job = {step, rope};
    if (rope->size && rope->filled_in_step != step->number) pool_run(runtime->pool, angles_task, &job, step->rows, 1);
    rope->filled_in_step = step->number;
}

static void rotate_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmRotate *op = job->op;
    const NmRope *rope = op->rope;
    (void)scratch;
    for (int row = begin; row < end; row++)
        for (int first = op->rope_at; first < op->rows.width; first += op->head_size)
            job->kernels->rotate(row_at(&op->rows, row) + first, angles_of(rope, row), rope->size, rope->adjacent);
}

void run_rotate(NmRuntime *runtime, const NmRotate *op) {
    update_angles(runtime, op->step, op->rope);
    run_on_rows(runtime, rotate_task, op, op->step->rows, ROW_GRAIN);
}
