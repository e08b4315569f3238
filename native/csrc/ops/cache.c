#include "cache.h"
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

static void store_head(const Kernels *kernels, const NmAttend *op, int row, int head, int page, int token,
                       uint16_t *halves) {
    uint16_t *keys = (uint16_t *)cached_keys(op, page, head);
    to_padded_halves(kernels, row_at(&op->keys, row) + head * op->head_size, op->head_size, halves);
    for (int i = 0; i < op->head_size; i++) keys[i * NM_PAGE + token] = halves[i];
    uint8_t *values = cached_values(op, page, head) + token * NM_PANEL * 2;
    to_padded_halves(kernels, row_at(&op->values, row) + head * op->head_size, op->head_size, halves);
    for (int b = 0; b < head_blocks(op); b++) memcpy(values + b * SQUARE_BYTES, halves + b * NM_PANEL, NM_PANEL * 2);
}

/* Stores one KV head of one row, and rotates the queries that go with it. */
static void store_row(const Kernels *kernels, const NmAttend *op, int head, int row, int page, int token,
                      void *scratch) {
    const int size = op->head_size, group = op->queries.width / op->keys.width;
    const float *angles = op->rope->angles + (size_t)row * 2 * size;
    for (int query = head * group; query < (head + 1) * group; query++)
        kernels->rotate(row_at(&op->queries, row) + query * size, angles, size, op->rope->adjacent);
    kernels->rotate(row_at(&op->keys, row) + head * size, angles, size, op->rope->adjacent);
    /* Products read whole pages, and a NaN left by the page's last owner would survive a weight of 0. */
    if (token == 0) memset(cached_keys(op, page, head), 0, head_bytes(op));
    store_head(kernels, op, row, head, page, token, scratch);
}

static int pages_touched(const NmSegment *segment) {
    return (segment->position + segment->rows - 1) / NM_PAGE - segment->position / NM_PAGE + 1;
}

typedef struct {
    const Kernels *kernels;
    const NmAttend *op;
    int pages;
} Job;

/* A unit is one head of the step's rows in one page. Attention then gives the same thread that head. */
static void store_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const NmAttend *op = job->op;
    for (int unit = begin; unit < end; unit++) {
        const NmSegment *segment = op->step->segments;
        int head = unit / job->pages, index = unit % job->pages;
        while (index >= pages_touched(segment)) index -= pages_touched(segment++);
        index += segment->position / NM_PAGE;
        int page = op->step->pages[segment->first_page + index];
        int stop = smaller(segment->position + segment->rows, (index + 1) * NM_PAGE);
        for (size_t at = 0; at < head_bytes(op); at += CACHE_LINE) __builtin_prefetch(cached_keys(op, page, head) + at);
        for (int position = larger(segment->position, index * NM_PAGE); position < stop; position++)
            store_row(job->kernels, op, head, segment->first_row + position - segment->position, page,
                      position % NM_PAGE, scratch);
    }
}

static void angles_task(const void *argument, int begin, int end, void *scratch) {
    const NmAttend *op = argument;
    const NmSegment *segment = op->step->segments;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        while (row >= segment->first_row + segment->rows) segment++;
        fill_angles(op->rope, op->head_size, segment->position + row - segment->first_row,
                    op->rope->angles + (size_t)row * 2 * op->head_size);
    }
}

void update_cache(NmRuntime *runtime, const NmAttend *op) {
    if (op->rope->filled_in_step != op->step->number) pool_run(runtime->pool, angles_task, op, op->step->rows, 1);
    op->rope->filled_in_step = op->step->number;
    Job job = {runtime->kernels, op, 0};
    for (int s = 0; s < op->step->segment_count; s++) job.pages += pages_touched(&op->step->segments[s]);
    pool_run(runtime->pool, store_task, &job, kv_heads(op) * job.pages, 1);
}
