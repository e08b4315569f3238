#include "ops/expert_store.h"
#include <math.h>

enum { SOURCES = 3 };

/* The aligned range of a file that has a matrix. */
typedef struct {
    int64_t offset;
    size_t bytes;
    size_t skipped, needed; /* The matrix starts and ends this far into the range. */
} FileRange;

static FileRange range_of(const NmSource *source) {
    const size_t skipped = source->offset % READ_ALIGNMENT;
    const size_t last_column = (source->matrix.columns - 1) * source->stride;
    const size_t needed = skipped + last_column + column_bytes(source->type, source->matrix.depth);
    return (FileRange){source->offset - skipped, round_up(needed, READ_ALIGNMENT), skipped, needed};
}

static int64_t staged_bytes(const NmStoredExpert *stored) {
    int64_t bytes = 0;
    for (int i = 0; i < stored->source_count; i++) bytes += range_of(&stored->sources[i]).bytes;
    return bytes;
}

static void start_round(Fetch *fetch) {
    NmExpertStore *store = fetch->store;
    uint8_t *out = store->staging;
    fetch->first = fetch->end;
    for (; fetch->end < smaller(fetch->count, fetch->first + MAX_READS / SOURCES); fetch->end++) {
        NmStoredExpert *stored = fetch->missing[fetch->end];
        if (out + staged_bytes(stored) > store->staging + store->staging_bytes) break;
        for (int i = 0; i < stored->source_count; i++) {
            const FileRange range = range_of(&stored->sources[i]);
            const int number = SOURCES * (fetch->end - fetch->first) + i;
            reader_start(store->reader, number, stored->sources[i].file, range.offset, range.bytes, out);
            stored->sources[i].memory = out;
            store->read_bytes += range.bytes;
            out += range.bytes;
        }
    }
}

bool start_fetch(Dispatch *job, NmStoredExpert **missing, Fetch *fetch) {
    const NmExperts *op = job->op;
    NmExpertStore *store = op->store;
    *fetch = (Fetch){.store = store, .missing = missing};
    if (!store->reader) store->reader = reader_new();
    if (!store->reader) return false;

    const int rows = *op->in.count;
    const float kept = expf(-rows / store->memory_rows);
    for (int expert = 0; expert < op->expert_count; expert++) op->stored[expert].use *= kept;
    store->calls++;
    for (Chunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++) {
        if (chunk->expert == op->shared) continue;
        NmStoredExpert *stored = &op->stored[chunk->expert - op->experts];
        stored->use += (1 - kept) * chunk->in.rows / rows;
        chunk->is_skipped = !stored->slot;
        if (stored->last_call == store->calls) continue;
        stored->last_call = store->calls;
        store->queries++;
        if (stored->slot) store->hits++;
        else missing[fetch->count++] = stored;
    }
    start_round(fetch);
    return true;
}

/* Returns a slot that is free, or else that of the least used expert which this call does not need. */
static int take_slot(NmExpertStore *store) {
    if (store->used_slots < store->slot_count) return store->used_slots++;
    int least_used = 0;
    float least_use = INFINITY;
    for (int slot = 0; slot < store->slot_count; slot++) {
        const NmStoredExpert *owner = store->owners[slot];
        if (!owner) return slot;
        if (owner->use < least_use && owner->last_call != store->calls) {
            least_used = slot;
            least_use = owner->use;
        }
    }
    store->owners[least_used]->slot = NULL;
    store->owners[least_used] = NULL;
    return least_used;
}

static NmStatus pack_into_slot(NmRuntime *runtime, NmExpertStore *store, NmStoredExpert *stored) {
    const int slot = take_slot(store);
    uint8_t *start = store->slots + slot * store->slot_bytes;
    NmExpert *expert = stored->expert;
    NmMatrix *matrices[] = {&expert->gate, stored->source_count == SOURCES ? &expert->up : &expert->down,
                            &expert->down};
    NmSource staged[SOURCES];
    size_t bytes = 0;
    for (int i = 0; i < stored->source_count; i++) {
        matrices[i]->data = start + reserve(&bytes, nm_matrix_bytes(matrices[i]));
        staged[i] = stored->sources[i];
        staged[i].matrix = *matrices[i];
        staged[i].offset = range_of(&stored->sources[i]).skipped;
    }
    const NmStatus status = nm_load(runtime, staged, stored->source_count);
    if (status != NM_OK) return status;
    store->owners[slot] = stored;
    stored->slot = start;
    return NM_OK;
}

/* Even after a failure, it waits for every read of the round, since those write to the staging memory. */
static NmStatus finish_round(NmRuntime *runtime, const Fetch *fetch) {
    NmStatus status = NM_OK;
    for (int index = fetch->first; index < fetch->end; index++) {
        NmStoredExpert *stored = fetch->missing[index];
        for (int i = 0; i < stored->source_count; i++) {
            const int64_t received = reader_wait(fetch->store->reader, SOURCES * (index - fetch->first) + i);
            if (received < (int64_t)range_of(&stored->sources[i]).needed) status = NM_READ_FAILED;
        }
        if (status == NM_OK) status = pack_into_slot(runtime, fetch->store, stored);
    }
    return status;
}

NmStatus finish_fetch(NmRuntime *runtime, Fetch *fetch) {
    while (fetch->first < fetch->count) {
        const NmStatus status = finish_round(runtime, fetch);
        if (status != NM_OK) return status;
        start_round(fetch);
    }
    return NM_OK;
}

void nm_close_store(NmExpertStore *store) {
    reader_free(store->reader);
    store->reader = NULL;
}
