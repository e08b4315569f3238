#include "ops/gather.h"
#include "ops/entries.h"
#include "ops/history.h"

enum { PLACES_AHEAD = 8 }; /* Chosen tokens lie anywhere, so they are fetched this early. */

static bool is_pooled(const NmAttend *op) { return op->sparse.window; }

static int chosen_count(const NmAttend *op, int position) {
    const NmSparse *sparse = &op->sparse;
    if (!sparse->entries.ratio) return 0;
    const int entries = entries_through(position, sparse->entries.ratio);
    return sparse->choices.data ? smaller(entries, sparse->choices.width) : entries;
}

static int recent_count(const NmAttend *op, int position) {
    return is_pooled(op) ? smaller(op->sparse.window, position + 1) : (position + 1) % op->sparse.entries.ratio;
}

int first_gathering_position(const NmAttend *op) {
    if (is_pooled(op)) return 0;
    const NmSparse *sparse = &op->sparse;
    return sparse->choices.data ? first_position_to_choose(sparse->choices.width, sparse->entries.ratio) : INT32_MAX;
}

int gathered_count(const NmAttend *op, int position) {
    const int places_per_entry = is_pooled(op) ? 1 : op->sparse.entries.ratio;
    return chosen_count(op, position) * places_per_entry + recent_count(op, position);
}

/* What one row sees. */
typedef struct {
    const NmAttend *op;
    const NmSequence *sequence;
    const int32_t *pages;
    const int32_t *choices; /* This is NULL if the row sees every entry. */
    int entries;
    int first_recent_place;
    int recent_offset; /* A recent token's position is its place plus this. */
} Sight;

static Sight sight_of(const NmAttend *op, int row) {
    const NmSequence *sequence = sequence_of(op->step, row);
    const int position = position_of(sequence, row);
    const int ratio = op->sparse.entries.ratio;
    const int entries = ratio ? entries_through(position, ratio) : 0;
    const int count = gathered_count(op, position);
    const bool has_chosen = chosen_count(op, position) < entries;
    return (Sight){.op = op,
                   .sequence = sequence,
                   .pages = op->step->pages + sequence->first_page,
                   .choices = has_chosen ? (const int32_t *)row_at(&op->sparse.choices, row) : NULL,
                   .entries = entries,
                   .first_recent_place = count - recent_count(op, position),
                   .recent_offset = position + 1 - count};
}

/* Choices may have come from another host, so they are not trusted. */
static int entry_for(const Sight *sight, int index) {
    return sight->choices ? larger(0, smaller(sight->choices[index], sight->entries - 1)) : index;
}

static int token_for(const Sight *sight, int place) {
    const int ratio = sight->op->sparse.entries.ratio;
    if (place >= sight->first_recent_place) return place + sight->recent_offset;
    return entry_for(sight, place / ratio) * ratio + place % ratio;
}

/* Copies one token between squares that have a token in each row. It also fetches a later token's rows. */
INLINE void copy_token(NmType type, int blocks, const uint8_t *in, int in_token, const uint8_t *later, int later_token,
                       uint8_t *out, int out_token) {
    const size_t bytes = column_bytes(type, NM_BLOCK);
    for (int block = 0; block < blocks; block++) {
        const size_t square = (size_t)block * NM_PAGE;
        __builtin_prefetch(later + (square + later_token) * bytes);
        uint8_t *target = out + (square + out_token) * bytes;
        const uint8_t *source = in + (square + in_token) * bytes;
        if (type == NM_F16) memcpy(target, source, NM_BLOCK * sizeof(uint16_t));
        else memcpy(target, source, bytes);
    }
}

static void gather_token(const Sight *sight, int head, int place, int later_place, const NmCache *out, int index) {
    const NmCache *cache = &sight->op->cache;
    const int token = token_for(sight, place);
    const int later_token = token_for(sight, later_place);
    const uint8_t *in = cached_keys(cache, sight->pages[token / NM_PAGE], head);
    const uint8_t *later = cached_keys(cache, sight->pages[later_token / NM_PAGE], head);
    uint8_t *target = cached_keys(out, index / NM_PAGE, 0);
    const size_t values_at = key_bytes(cache);
    if (!cache->is_latent)
        copy_token(cache->key_type, head_blocks(cache), in, token % NM_PAGE, later, later_token % NM_PAGE, target,
                   index % NM_PAGE);
    copy_token(cache->value_type, value_blocks(cache), in + values_at, token % NM_PAGE, later + values_at,
               later_token % NM_PAGE, target + values_at, index % NM_PAGE);
}

static void gather_pooled(const Kernels *kernels, const Sight *sight, int place, int later_place, const NmCache *out,
                          int index) {
    const NmSparse *sparse = &sight->op->sparse;
    uint16_t recent[NM_MAX_ENTRY_SIZE];
    const uint16_t *halves = recent;
    if (place < sight->first_recent_place) {
        halves = entry_at(&sparse->entries, sight->pages, entry_for(sight, place));
        const int later = entry_for(sight, smaller(later_place, sight->first_recent_place - 1));
        prefetch_floats((const float *)entry_at(&sparse->entries, sight->pages, later), out->head_size / 2);
    } else {
        const Ring ring = ring_for(&sparse->history, &sight->op->keys);
        kernels->to_halves(row_from(&ring, sight->sequence, place + sight->recent_offset), out->head_size, recent);
    }
    for (int block = 0; block < head_blocks(out); block++) {
        uint16_t *square = (uint16_t *)cached_values(out, index / NM_PAGE, 0, block);
        memcpy(square + index % NM_PAGE * NM_BLOCK, halves + block * NM_BLOCK, NM_BLOCK * sizeof(uint16_t));
    }
}

void gather_pages(const Kernels *kernels, const NmAttend *op, int row, int head, int first, int end,
                  const NmCache *out) {
    const Sight sight = sight_of(op, row);
    const int count = end - first;
    if (count % NM_PAGE) memset(cached_keys(out, count / NM_PAGE, 0), 0, head_bytes(out));
    for (int place = first; place < end; place++) {
        const int later_place = smaller(place + PLACES_AHEAD, end - 1);
        if (is_pooled(op)) gather_pooled(kernels, &sight, place, later_place, out, place - first);
        else gather_token(&sight, head, place, later_place, out, place - first);
    }
}
