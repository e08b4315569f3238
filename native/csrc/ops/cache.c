#include "cache.h"
#include "ops.h"
#include <math.h>

size_t nm_cache_page_bytes(int kv_heads, int head_size) {
    return page_bytes(&(NmAttend){.keys.width = kv_heads * head_size, .head_size = head_size});
}

static void fill_angles(const NmRope *rope, int size, int position, float *angles) {
    for (int pair = 0; pair < size / 2; pair++) {
        int i = rope->adjacent ? 2 * pair : pair, j = rope->adjacent ? i + 1 : i + size / 2;
        float angle = position * rope->frequencies[pair], sine = sinf(angle);
        angles[i] = angles[j] = cosf(angle);
        angles[size + i] = -sine, angles[size + j] = sine;
    }
}

static void to_padded_halves(const Kernels *kernels, const float *head, int size, uint16_t *out) {
    int whole = size / NM_BLOCK * NM_BLOCK;
    kernels->to_halves(head, whole, out);
    if (whole == size) return;
    float rest[NM_BLOCK] = {0};
    memcpy(rest, head + whole, (size - whole) * sizeof(float));
    kernels->to_halves(rest, NM_BLOCK, out + whole);
}

static void store_head(const Kernels *kernels, const NmAttend *op, int row, int head, int page, int token, uint16_t *halves) {
    uint16_t *keys = (uint16_t *)cached_keys(op, page, head);
    to_padded_halves(kernels, row_at(&op->keys, row) + head * op->head_size, op->head_size, halves);
    for (int i = 0; i < op->head_size; i++) keys[i * NM_PAGE + token] = halves[i];
    uint8_t *values = cached_values(op, page, head) + token * NM_PANEL * 2;
    to_padded_halves(kernels, row_at(&op->values, row) + head * op->head_size, op->head_size, halves);
    for (int b = 0; b < head_blocks(op); b++) memcpy(values + b * SQUARE_BYTES, halves + b * NM_PANEL, NM_PANEL * 2);
}

static void store_row(const Kernels *kernels, const NmAttend *op, int row, int position, int page, void *scratch) {
    int size = op->head_size;
    float *angles = op->rope->angles + (size_t)row * 2 * size;
    if (op->rope->filled_in_step != op->step->number) fill_angles(op->rope, size, position, angles);
    for (int i = 0; i < op->queries.width; i += size) kernels->rotate(row_at(&op->queries, row) + i, angles, size, op->rope->adjacent);
    for (int i = 0; i < op->keys.width; i += size) kernels->rotate(row_at(&op->keys, row) + i, angles, size, op->rope->adjacent);
    /* Products read whole pages, and a NaN left by the page's last owner would survive a weight of 0. */
    if (position % NM_PAGE == 0) memset(cached_keys(op, page, 0), 0, page_bytes(op));
    for (int head = 0; head < kv_heads(op); head++) store_head(kernels, op, row, head, page, position % NM_PAGE, scratch);
}

static int pages_touched(const NmSegment *segment) {
    return (segment->position + segment->rows - 1) / NM_PAGE - segment->position / NM_PAGE + 1;
}

/* A unit is the step's rows in one page. */
static void store_task(const void *argument, int begin, int end, void *scratch) {
    const RowJob *job = argument;
    const NmAttend *op = job->op;
    const NmSegment *segment = op->step->segments;
    for (int unit = begin, passed = 0; unit < end; unit++) {
        while (unit >= passed + pages_touched(segment)) passed += pages_touched(segment++);
        int index = segment->position / NM_PAGE + unit - passed, page = op->step->pages[segment->first_page + index];
        int stop = smaller(segment->position + segment->rows, (index + 1) * NM_PAGE);
        for (int position = larger(segment->position, index * NM_PAGE); position < stop; position++)
            store_row(job->kernels, op, segment->first_row + position - segment->position, position, page, scratch);
    }
}

void update_cache(NmRuntime *runtime, const NmAttend *op) {
    int units = 0;
    for (int s = 0; s < op->step->segment_count; s++) units += pages_touched(&op->step->segments[s]);
    pool_run(runtime->pool, store_task, &(RowJob){runtime->kernels, op}, units, 1);
    op->rope->filled_in_step = op->step->number;
}
