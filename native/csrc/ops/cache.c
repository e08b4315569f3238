#include "ops/cache.h"
#include "kernels/pack.h"
#include "kernels/quantise.h"
#include "ops/rope.h"

size_t nm_cache_page_bytes(const NmCache *cache) { return page_bytes(cache); }

typedef uint16_t EightHalves __attribute__((vector_size(16), aligned(2), may_alias));

/* Three rounds of interleaving transpose each 8 by 8 halves. */
void transpose_square(const void *restrict square, void *restrict transposed) {
    const EightHalves *in = square;
    EightHalves *out = transposed;
    enum { ACROSS = NM_PANEL / 8 };
    for (int y = 0; y < ACROSS; y++)
        for (int x = 0; x < ACROSS; x++) {
            EightHalves rows[4][8];
            FOR_UNROLLED (int i = 0; i < 8; i++) rows[0][i] = in[(8 * y + i) * ACROSS + x];
            FOR_UNROLLED (int round = 0; round < 3; round++)
                FOR_UNROLLED (int i = 0; i < 4; i++) {
                    const EightHalves upper = rows[round][i];
                    const EightHalves lower = rows[round][i + 4];
                    rows[round + 1][2 * i] = SHUFFLE(upper, lower, 0, 8, 1, 9, 2, 10, 3, 11);
                    rows[round + 1][2 * i + 1] = SHUFFLE(upper, lower, 4, 12, 5, 13, 6, 14, 7, 15);
                }
            FOR_UNROLLED (int i = 0; i < 8; i++) out[(8 * x + i) * ACROSS + y] = rows[3][i];
        }
}

Panel values_of(const Kernels *kernels, const NmCache *cache, const int32_t *pages, int count, int head, int block,
                uint8_t *scratch) {
    if (cache->value_type == NM_F16)
        return (Panel){.data = cached_values(cache, 0, head, block),
                       .type = NM_F16,
                       .blocks = count,
                       .pages = pages,
                       .page_bytes = page_bytes(cache)};
    for (int i = 0; i < count; i++)
        kernels->blocks_to_halves(cache->value_type, cached_values(cache, pages[i], head, block), NM_PAGE,
                                  (uint16_t *)(scratch + i * SQUARE_BYTES));
    return (Panel){.data = scratch, .type = NM_F16, .blocks = count};
}

static bool has_rounded_keys(const NmRuntime *runtime, const NmCache *cache) {
    return cache->key_type == NM_F16 && attends_in_int16(runtime);
}

Panel keys_of(const NmRuntime *runtime, const NmCache *cache, int page, int head, uint8_t *scratch) {
    const int blocks = head_blocks(cache);
    if (!transposes_keys(cache))
        return (Panel){.data = cached_keys(cache, page, head),
                       .type = cache->key_type,
                       .blocks = blocks,
                       .is_rounded = has_rounded_keys(runtime, cache)};
    uint8_t *decoded = scratch + blocks * SQUARE_BYTES;
    for (int block = 0; block < blocks; block++) {
        const uint8_t *square = cached_keys(cache, page, head) + panel_bytes(cache->key_type, block);
        if (cache->key_type != NM_F16) {
            runtime->kernels->blocks_to_halves(cache->key_type, square, NM_PAGE, (uint16_t *)decoded);
            square = decoded;
        }
        transpose_square(square, scratch + block * SQUARE_BYTES);
    }
    return (Panel){.data = scratch, .type = NM_F16, .blocks = blocks};
}

static void encode_blocks(const Kernels *kernels, NmType type, const float *in, int count, uint8_t *out) {
    if (type == NM_F16) kernels->to_halves(in, count, (uint16_t *)out);
    else quantise(NM_F32, (const uint8_t *)in, count, type, out);
}

/* Writes a head's values as a file would have them, padded with zeros to a multiple of NM_BLOCK. */
static void encode_head(const Kernels *kernels, NmType type, const float *head, int size, uint8_t *out) {
    const int whole = size / NM_BLOCK * NM_BLOCK;
    encode_blocks(kernels, type, head, whole, out);
    if (whole == size) return;
    float padded[NM_BLOCK] = {0};
    memcpy(padded, head + whole, (size - whole) * sizeof(float));
    encode_blocks(kernels, type, padded, NM_BLOCK, out + column_bytes(type, whole));
}

/* Returns the head with zeros up to a multiple of NM_BLOCK, which may be a copy in `scratch`. */
static const float *padded_head(const float *head, int size, float *scratch) {
    if (size % NM_BLOCK == 0) return head;
    memset(scratch, 0, round_up(size, NM_BLOCK) * sizeof(float));
    return memcpy(scratch, head, size * sizeof(float));
}

static void store_key(const NmRuntime *runtime, const NmCache *cache, const float *key, int token, uint8_t *panel,
                      void *scratch) {
    const int padded_size = head_blocks(cache) * NM_BLOCK;
    if (has_rounded_keys(runtime, cache)) {
        runtime->kernels->round_key(padded_head(key, cache->head_size, scratch), head_blocks(cache), token, panel);
    } else {
        encode_head(runtime->kernels, cache->key_type, key, cache->head_size, scratch);
        pack_column(cache->key_type, scratch, padded_size, token, panel);
    }
}

/* Writes a head as one row of each of its squares. */
static void store_as_rows(const Kernels *kernels, NmType type, const float *head, int size, int token, uint8_t *squares,
                          uint8_t *scratch) {
    const int block_bytes = column_bytes(type, NM_BLOCK);
    encode_head(kernels, type, head, size, scratch);
    for (int block = 0; block < divide_up(size, NM_BLOCK); block++)
        memcpy(squares + panel_bytes(type, block) + token * block_bytes, scratch + block * block_bytes, block_bytes);
}

static void store_pairs(const TileKernels *tiles, const NmCache *cache, const float *key, const float *value, int head,
                        int page, int token, float *scratch) {
    const int blocks = head_blocks(cache);
    uint32_t pairs[blocks * NM_BLOCK / 2];
    uint32_t (*keys)[NM_PAGE] = (void *)cached_keys(cache, page, head);
    tiles->prepare[BFLOAT16](padded_head(key, cache->head_size, scratch), NM_BLOCK, blocks, pairs,
                             piece_bytes(BFLOAT16));
    for (int pair = 0; pair < blocks * NM_BLOCK / 2; pair++) keys[pair][token] = pairs[pair];

    value = padded_head(value, cache->value_size, scratch);
    for (int block = 0; block < value_blocks(cache); block++)
        tiles->store_value(value + block * NM_BLOCK, token, cached_values(cache, page, head, block));
}

void place_head(const Kernels *kernels, const NmAttend *op, NmHeadNorm norm, const float *head, int row, float *out) {
    const NmRope *rope = op->rope;
    if (norm.weight) kernels->norm(head, norm.weight, op->cache.head_size, norm.epsilon, out);
    else memcpy(out, head, op->cache.head_size * sizeof(float));
    kernels->rotate(out + op->rope_at, angles_of(rope, row), rope->size, rope->adjacent);
}

/* Stores one KV head of one row, as token number `token` of a page. */
static void store_row(const NmRuntime *runtime, const NmAttend *op, int head, int row, int page, int token,
                      void *scratch) {
    const NmCache *cache = &op->cache;
    /* Products read whole pages, and a NaN left by the page's last owner would survive a weight of 0. */
    if (token == 0) memset(cached_keys(cache, page, head), 0, head_bytes(cache));
    float key[cache->head_size];
    place_head(runtime->kernels, op, op->key_norm, row_at(&op->keys, row) + head * cache->head_size, row, key);
    const float *value = cache->is_latent ? key : row_at(&op->values, row) + head * cache->value_size;
    if (has_paired_pages(runtime, op)) {
        store_pairs(runtime->tiles, cache, key, value, head, page, token, scratch);
        return;
    }
    uint8_t *keys = cached_keys(cache, page, head);
    if (cache->has_key_rows)
        store_as_rows(runtime->kernels, cache->key_type, key, cache->head_size, token, keys, scratch);
    else if (!cache->is_latent) store_key(runtime, cache, key, token, keys, scratch);
    store_as_rows(runtime->kernels, cache->value_type, value, cache->value_size, token,
                  cached_values(cache, page, head, 0), scratch);
}

static void prefetch_row(const NmAttend *op, int head, int row) {
    const NmCache *cache = &op->cache;
    prefetch_floats(row_at(&op->keys, row) + head * cache->head_size, cache->head_size);
    if (!cache->is_latent) prefetch_floats(row_at(&op->values, row) + head * cache->value_size, cache->value_size);
}

static int pages_touched(const NmSequence *sequence) {
    return (sequence->position + sequence->rows - 1) / NM_PAGE - sequence->position / NM_PAGE + 1;
}

/* Stores one head of a sequence's rows that fall in its page number `index`. */
static void store_page(const NmRuntime *runtime, const NmAttend *op, const NmSequence *sequence, int index, int head,
                       void *scratch) {
    const int page = pages_of(op, sequence)[index];
    const uint8_t *cached = cached_keys(&op->cache, page, head);
    const size_t bytes = head_bytes(&op->cache);
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) __builtin_prefetch(cached + offset);

    const int begin = larger(sequence->position, index * NM_PAGE);
    const int end = smaller(sequence->position + sequence->rows, (index + 1) * NM_PAGE);
    for (int position = begin; position < end; position++) {
        const int row = sequence->first_row + position - sequence->position;
        if (position + ROWS_AHEAD < end) prefetch_row(op, head, row + ROWS_AHEAD);
        store_row(runtime, op, head, row, page, position % NM_PAGE, scratch);
    }
}

/* A unit is one head of the step's rows in one page. Attention then gives the same thread that head. */
static void store_task(const void *argument, int begin, int end, void *scratch) {
    const StoreJob *job = argument;
    for (int unit = begin; unit < end; unit++) {
        const int head = unit / job->pages;
        const NmSequence *sequence = job->op->step->sequences;
        int pages_before = unit % job->pages;
        while (pages_before >= pages_touched(sequence)) {
            pages_before -= pages_touched(sequence);
            sequence++;
        }
        store_page(job->runtime, job->op, sequence, sequence->position / NM_PAGE + pages_before, head, scratch);
    }
}

Phase store_phase(const NmRuntime *runtime, const NmAttend *op, StoreJob *job) {
    *job = (StoreJob){.runtime = runtime, .op = op};
    for (int i = 0; i < op->step->sequence_count; i++) job->pages += pages_touched(&op->step->sequences[i]);
    return (Phase){.task = store_task, .argument = job, .units = op->cache.heads * job->pages, .grain = 1};
}
