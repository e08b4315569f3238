/* Attention of one band of queries over one partition of its context, with an online softmax.
 *
 * Positions are cut into spans of a few pages, which are scored together, and spans are grouped into partitions. A band
 * is a few tokens of one sequence that lie in one span. Both cuts follow from a token's position alone, and a masked
 * score adds exactly nothing. So a token's result does not depend on how its sequence was divided into steps. */
#pragma once
#include "ops/cache.h"

typedef struct {
    const int32_t *pages; /* This is the whole sequence's page table. */
    int first_row;
    int tokens;
    int position;          /* The first token has this position. */
    int sight;             /* Every token sees as far as this position, or as far as its own if that is further. */
    const NmPlace *places; /* With these, each token has the window of its anchor. */
    /* A band that gathers has one token. Its position is then the last place of what gather.h puts together for it. */
    bool gathers;
} Band;

/* The sizes that all the bands of one operation share. */
typedef struct {
    const NmRuntime *runtime;
    const NmAttend *op;
    /* Query heads are taken in groups that share a KV head, and `head` numbers those groups. Each KV head has one
     * group, unless that would leave threads idle. */
    int group; /* A group has this many query heads. */
    int groups_per_kv_head;
    int value_size;
    int value_blocks;
    int span_pages;
} Attention;

/* What a band has summed for one group: [value blocks][rows][NM_PANEL] floats, and each row's softmax. A row is one
 * query head of one token. */
typedef struct {
    float *sums;
    Softmax *states;
} Partial;

INLINE int rows_of(const Attention *attention, const Band *band) { return band->tokens * attention->group; }

INLINE int first_seen(const NmAttend *op, int position) {
    return op->window ? larger(0, position + 1 - op->window) : 0;
}

INLINE int first_seen_by(const NmAttend *op, const Band *band, int token) {
    return first_seen(op, band->places ? band->places[token].anchor : band->position + token);
}

INLINE int last_seen(const Band *band, int token) { return larger(band->sight, band->position + token); }

INLINE int pages_seen(const Band *band) { return last_seen(band, band->tokens - 1) / NM_PAGE + 1; }

INLINE int span_of(const Attention *attention, int position) { return position / (attention->span_pages * NM_PAGE); }

/* Returns where a row of a band lies in the queries or the output, whose heads have `size` values. */
INLINE float *head_in(const Attention *attention, const NmRows *rows, int size, const Band *band, int head, int row) {
    const int group = attention->group;
    return row_at(rows, band->first_row + row / group) + (head * group + row % group) * size;
}

/* Norms, rotates, scales and rounds the band's queries, into a thread's `memory`. */
void prepare_queries(const Attention *attention, const Band *band, int head, uint8_t *memory);

/* Sums over spans [begin, end), with the queries that were prepared in that memory. */
void attend_spans(const Attention *attention, const Band *band, int head, int begin, int end, Partial out,
                  uint8_t *memory);
