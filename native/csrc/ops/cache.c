#include "cache.h"
#include "../pack.h"
#include "../quantise.h"
#include <math.h>

size_t nm_cache_page_bytes(const NmCache *cache) { return page_bytes(cache); }

typedef uint16_t Eight __attribute__((vector_size(16), aligned(2), may_alias));

/* Three rounds of interleaving turn each 8 by 8 of the halves. */
static void transpose_square(const Eight *restrict in, Eight *restrict out) {
    enum { ACROSS = NM_PANEL / 8 };
    const Eight low = {0, 8, 1, 9, 2, 10, 3, 11}, high = {4, 12, 5, 13, 6, 14, 7, 15};
    for (int y = 0; y < ACROSS; y++)
        for (int x = 0; x < ACROSS; x++) {
            Eight rows[4][8];
            FOR_UNROLLED (int i = 0; i < 8; i++) rows[0][i] = in[(8 * y + i) * ACROSS + x];
            FOR_UNROLLED (int round = 0; round < 3; round++)
                FOR_UNROLLED (int i = 0; i < 8; i++)
                    rows[round + 1][i] =
                        __builtin_shuffle(rows[round][i / 2], rows[round][i / 2 + 4], i % 2 ? high : low);
            FOR_UNROLLED (int i = 0; i < 8; i++) out[(8 * x + i) * ACROSS + y] = rows[3][i];
        }
}

Panel values_of(const Kernels *kernels, const NmCache *cache, const int32_t *pages, int count, int head, int block,
                uint8_t *scratch) {
    if (cache->value_type == NM_F16)
        return (Panel){cached_values(cache, 0, head, block), NM_F16, count, pages, page_bytes(cache), .next = NULL};
    for (int p = 0; p < count; p++)
        kernels->blocks_to_halves(cache->value_type, cached_values(cache, pages[p], head, block), NM_PAGE,
                                  (uint16_t *)(scratch + p * SQUARE_BYTES));
    return (Panel){scratch, NM_F16, count, .next = NULL};
}

static bool has_rounded_keys(const NmRuntime *runtime, const NmCache *cache) {
    return cache->key_type == NM_F16 && attends_in_int16(runtime);
}

Panel keys_of(const NmRuntime *runtime, const NmCache *cache, int page, int head, uint8_t *scratch) {
    const int blocks = head_blocks(cache);
    if (!cache->is_latent)
        return (Panel){cached_keys(cache, page, head), cache->key_type, blocks,
                       .is_rounded = has_rounded_keys(runtime, cache)};
    for (int b = 0; b < blocks; b++) {
        const uint8_t *square = cached_values(cache, page, head, b);
        if (cache->value_type != NM_F16)
            square = values_of(runtime->kernels, cache, &page, 1, head, b, scratch + blocks * SQUARE_BYTES).data;
        transpose_square((const Eight *)square, (Eight *)(scratch + b * SQUARE_BYTES));
    }
    return (Panel){scratch, NM_F16, blocks, .next = NULL};
}

static void fill_angles(const NmRope *rope, int position, float *angles) {
    const int size = rope->size;
    for (int pair = 0; pair < size / 2; pair++) {
        int i = rope->adjacent ? 2 * pair : pair, j = rope->adjacent ? i + 1 : i + size / 2;
        float angle = position * rope->frequencies[pair], sine = sinf(angle) * rope->magnitude;
        angles[i] = angles[j] = cosf(angle) * rope->magnitude;
        angles[size + i] = -sine, angles[size + j] = sine;
    }
}

/* As a file would have them, padded to whole blocks. */
static void encode(const Kernels *kernels, NmType type, const float *head, int size, uint8_t *out) {
    for (int done = 0; done < size;) {
        float rest[NM_BLOCK] = {0};
        int whole = (size - done) / NM_BLOCK * NM_BLOCK, count = larger(whole, NM_BLOCK);
        const float *in = whole ? head + done : memcpy(rest, head + done, (size - done) * sizeof(float));
        if (type == NM_F16) kernels->to_halves(in, count, (uint16_t *)out);
        else quantise(NM_F32, (const uint8_t *)in, count, type, out);
        done += count, out += column_bytes(type, count);
    }
}

static void store_key(const NmRuntime *runtime, const NmCache *cache, const float *key, int token, uint8_t *panel,
                      void *scratch) {
    const int padded_size = head_blocks(cache) * NM_BLOCK;
    if (has_rounded_keys(runtime, cache)) {
        float *padded = memcpy(scratch, key, cache->head_size * sizeof(float));
        memset(padded + cache->head_size, 0, (padded_size - cache->head_size) * sizeof(float));
        runtime->kernels->round_key(padded, head_blocks(cache), token, panel);
    } else {
        encode(runtime->kernels, cache->key_type, key, cache->head_size, scratch);
        pack_column(cache->key_type, scratch, padded_size, token, panel);
    }
}

static void store_head(const NmRuntime *runtime, const NmAttend *op, int row, int head, int page, int token,
                       uint8_t *encoded) {
    const NmCache *cache = &op->cache;
    const int size = cache->head_size, bytes = column_bytes(cache->value_type, NM_BLOCK);
    if (!cache->is_latent)
        store_key(runtime, cache, row_at(&op->keys, row) + head * size, token, cached_keys(cache, page, head), encoded);
    encode(runtime->kernels, cache->value_type, row_at(cache->is_latent ? &op->keys : &op->values, row) + head * size,
           size, encoded);
    for (int b = 0; b < head_blocks(cache); b++)
        memcpy(cached_values(cache, page, head, b) + token * bytes, encoded + b * bytes, bytes);
}

/* Stores one KV head of one row, and rotates the queries that go with it. */
static void store_row(const NmRuntime *runtime, const NmAttend *op, int head, int row, int page, int token,
                      void *scratch) {
    const Kernels *kernels = runtime->kernels;
    const NmRope *rope = op->rope;
    const int size = op->cache.head_size, group = op->queries.width / op->keys.width;
    const float *angles = rope->angles + (size_t)row * 2 * rope->size;
    for (int query = head * group; query < (head + 1) * group; query++)
        kernels->rotate(row_at(&op->queries, row) + query * size + op->rope_at, angles, rope->size, rope->adjacent);
    kernels->rotate(row_at(&op->keys, row) + head * size + op->rope_at, angles, rope->size, rope->adjacent);
    /* Products read whole pages, and a NaN left by the page's last owner would survive a weight of 0. */
    if (token == 0) memset(cached_keys(&op->cache, page, head), 0, head_bytes(&op->cache));
    store_head(runtime, op, row, head, page, token, scratch);
}

static int pages_touched(const NmSequence *segment) {
    return (segment->position + segment->rows - 1) / NM_PAGE - segment->position / NM_PAGE + 1;
}

typedef struct {
    const NmRuntime *runtime;
    const NmAttend *op;
    int pages;
} Job;

/* A unit is one head of the step's rows in one page. Attention then gives the same thread that head. */
static void store_task(const void *argument, int begin, int end, void *scratch) {
    const Job *job = argument;
    const NmAttend *op = job->op;
    for (int unit = begin; unit < end; unit++) {
        const NmSequence *segment = op->step->sequences;
        int head = unit / job->pages, index = unit % job->pages;
        while (index >= pages_touched(segment)) index -= pages_touched(segment++);
        index += segment->position / NM_PAGE;
        int page = op->step->pages[segment->first_page + index];
        int stop = smaller(segment->position + segment->rows, (index + 1) * NM_PAGE);
        const uint8_t *own = cached_keys(&op->cache, page, head);
        for (size_t at = 0, bytes = head_bytes(&op->cache); at < bytes; at += CACHE_LINE) __builtin_prefetch(own + at);
        for (int position = larger(segment->position, index * NM_PAGE); position < stop; position++)
            store_row(job->runtime, op, head, segment->first_row + position - segment->position, page,
                      position % NM_PAGE, scratch);
    }
}

static void angles_task(const void *argument, int begin, int end, void *scratch) {
    const NmAttend *op = argument;
    const NmSequence *segment = op->step->sequences;
    (void)scratch;
    for (int row = begin; row < end; row++) {
        while (row >= segment->first_row + segment->rows) segment++;
        fill_angles(op->rope, segment->position + row - segment->first_row,
                    op->rope->angles + (size_t)row * 2 * op->rope->size);
    }
}

void update_cache(NmRuntime *runtime, const NmAttend *op) {
    if (op->rope->filled_in_step != op->step->number) pool_run(runtime->pool, angles_task, op, op->step->rows, 1);
    op->rope->filled_in_step = op->step->number;
    Job job = {runtime, op, 0};
    for (int s = 0; s < op->step->sequence_count; s++) job.pages += pages_touched(&op->step->sequences[s]);
    pool_run(runtime->pool, store_task, &job, op->cache.heads * job.pages, 1);
}
