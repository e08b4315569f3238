#include "ops/rope.h"
#include "ops/ops.h"
#include <math.h>

static void fill_angles_by_axes(const NmRope *rope, const int32_t *positions, float *angles) {
    const int size = rope->size;
    for (int pair = 0; pair < size / 2; pair++) {
        const int first = rope->adjacent ? 2 * pair : pair;
        const int second = rope->adjacent ? first + 1 : first + size / 2;
        const float angle = positions[rope->axes ? rope->axes[pair] : 0] * rope->frequencies[pair];
        const float sine = sinf(angle) * rope->magnitude;
        const float cosine = cosf(angle) * rope->magnitude;
        angles[first] = cosine;
        angles[second] = cosine;
        angles[size + first] = -sine;
        angles[size + second] = sine;
    }
}

void fill_angles(const NmRope *rope, int position, float *angles) {
    fill_angles_by_axes(rope, (int32_t[]){position, position, position}, angles);
}

typedef struct {
    const NmStep *step;
    const NmRope *rope;
} AnglesJob;

/* A unit is one row. */
static void angles_task(const void *argument, int begin, int end, void *scratch) {
    const AnglesJob *job = argument;
    (void)scratch;
    const NmRope *rope = job->rope;
    for (int row = begin; row < end; row++) {
        const NmSequence *sequence = sequence_of(job->step, row);
        const int position = position_of(sequence, row) + (rope->axes ? sequence->rope_shift : 0);
        if (rope->axes && job->step->has_places)
            fill_angles_by_axes(rope, job->step->places[row].axes, angles_of(rope, row));
        else fill_angles(rope, position, angles_of(rope, row));
    }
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
