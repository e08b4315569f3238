/* The workers of one host share a switchboard:
 *
 *   a signal and a mark for each worker | a mailbox for each [callee][caller]
 *
 * A mailbox carries one call at a time. The rows travel in buffers that both programs name. */
#include "runtime/channel.h"
#include "platform/platform.h"
#include "runtime/signal.h"
#include <stdalign.h>
#include <stdlib.h>

enum { FIRST_BUCKET_NS = 10000 };
enum { PROGRAM_TAKEN = -1 };

typedef struct {
    alignas(CACHE_LINE) Signal signal;
    alignas(CACHE_LINE) _Atomic uint64_t mark; /* This names the last exchange that the worker has come to. */
} Presence;

/* The caller fills the first cache line, and the callee fills the second. */
typedef struct {
    alignas(CACHE_LINE) atomic_uint sent;
    uint32_t epoch;
    uint32_t step;
    int32_t program;
    alignas(CACHE_LINE) atomic_uint answered;
    uint32_t answered_step;
    NmStatus status;
} Mailbox;

struct NmChannel {
    Presence *presences;
    Mailbox *mailboxes;
    int workers;
    int self;
    uint32_t epoch;
    int64_t deadline_ns;
    NmProgram *const *programs;
    int program_count;
    atomic_bool woken;
    NmWaits waits;
    int64_t sent_at_ns[]; /* For each worker, when it was last called. */
};

size_t nm_switchboard_bytes(int workers) { return workers * (sizeof(Presence) + workers * sizeof(Mailbox)); }

NmChannel *nm_channel_new(void *switchboard, int workers, int self, uint32_t epoch, double deadline_s,
                          NmProgram *const *programs, int program_count) {
    NmChannel *channel = calloc(1, sizeof *channel + workers * sizeof(int64_t));
    if (!channel) return NULL;
    channel->presences = switchboard;
    channel->mailboxes = (Mailbox *)(channel->presences + workers);
    channel->workers = workers;
    channel->self = self;
    channel->epoch = epoch;
    channel->deadline_ns = deadline_s * 1e9;
    channel->programs = programs;
    channel->program_count = program_count;
    channel->presences[self].signal.name = (uint64_t)now_ns() * workers + self;
    return channel;
}

void nm_channel_free(NmChannel *channel) { free(channel); }

const NmWaits *nm_channel_waits(const NmChannel *channel) { return &channel->waits; }

static Signal *signal_of(const NmChannel *channel, int worker) { return &channel->presences[worker].signal; }

static Mailbox *mailbox_of(const NmChannel *channel, int callee, int caller) {
    return &channel->mailboxes[callee * channel->workers + caller];
}

void nm_channel_restart(NmChannel *channel, uint32_t epoch) {
    channel->epoch = epoch;
    atomic_store(&signal_of(channel, channel->self)->sleepers, 0); /* A worker may have been killed in its sleep. */
    for (int caller = 0; caller < channel->workers; caller++) {
        Mailbox *mailbox = mailbox_of(channel, channel->self, caller);
        atomic_store(&mailbox->answered, atomic_load(&mailbox->sent));
    }
}

static bool is_pending(Mailbox *mailbox) { return atomic_load(&mailbox->sent) != atomic_load(&mailbox->answered); }

/* The program's number is taken out of the mailbox while its call runs, so that a stage that waits for its own shards
 * does not answer the same call again. */
static void answer_calls(NmChannel *channel, NmRuntime *runtime, RunProgram *run) {
    for (int caller = 0; caller < channel->workers; caller++) {
        Mailbox *mailbox = mailbox_of(channel, channel->self, caller);
        if (!is_pending(mailbox) || mailbox->program < 0) continue;
        const int program = mailbox->program;
        const unsigned call_number = atomic_load(&mailbox->sent);
        mailbox->program = PROGRAM_TAKEN;
        mailbox->answered_step = mailbox->step;
        const bool is_known =
            mailbox->epoch == channel->epoch && program < channel->program_count && channel->programs[program];
        mailbox->status = is_known ? run(runtime, channel->programs[program]) : NM_STALE;
        atomic_store(&mailbox->answered, call_number);
        signal_raise(signal_of(channel, caller));
    }
}

static int64_t spin_ns_after(const NmRuntime *runtime, int64_t worked_ns) {
    if (!runtime->spin) return 0;
    return worked_ns < LONGEST_SPIN_NS ? SPIN_NS + worked_ns : LONGEST_SPIN_NS;
}

/* The pool's helpers stay awake for as long as their leader does. */
static void wait_for(NmRuntime *runtime, Signal *signal, unsigned seen, int64_t spin_ns, int64_t timeout_ns) {
    pool_stay_awake(runtime->pool, now_ns() + spin_ns);
    signal_wait(signal, seen, spin_ns, timeout_ns);
}

void channel_serve(NmChannel *channel, NmRuntime *runtime, RunProgram *run) {
    Signal *signal = signal_of(channel, channel->self);
    bool was_called = false;
    while (true) {
        const unsigned seen = signal_count(signal);
        const int64_t started = now_ns();
        answer_calls(channel, runtime, run);
        if (atomic_exchange(&channel->woken, false)) return;
        /* Until a call comes, leave the core to the orchestrator, which is preparing the next step. */
        const int64_t spin_ns = was_called ? spin_ns_after(runtime, now_ns() - started) : 0;
        wait_for(runtime, signal, seen, spin_ns, 0);
        was_called = true;
    }
}

void nm_channel_wake(NmChannel *channel) {
    atomic_store(&channel->woken, true);
    signal_raise(signal_of(channel, channel->self));
}

void channel_send(const NmCall *call) {
    NmChannel *channel = call->channel;
    Mailbox *mailbox = mailbox_of(channel, call->worker, channel->self);
    mailbox->epoch = call->step->epoch;
    mailbox->step = call->step->number;
    mailbox->program = call->program;
    channel->sent_at_ns[call->worker] = now_ns();
    atomic_fetch_add(&mailbox->sent, 1);
    signal_raise(signal_of(channel, call->worker));
}

static void count_wait(NmWaits *waits, int64_t nanoseconds) {
    int bucket = 0;
    while (bucket < NM_WAIT_BUCKETS - 1 && nanoseconds > (int64_t)FIRST_BUCKET_NS << bucket) bucket++;
    waits->counts[bucket]++;
    waits->nanoseconds += nanoseconds;
}

NmStatus channel_await(NmRuntime *runtime, const NmCall *call, RunProgram *run) {
    NmChannel *channel = call->channel;
    Mailbox *mailbox = mailbox_of(channel, call->worker, channel->self);
    Signal *signal = signal_of(channel, channel->self);
    while (true) {
        const unsigned seen = signal_count(signal);
        answer_calls(channel, runtime, run);
        const int64_t waited_ns = now_ns() - channel->sent_at_ns[call->worker];
        if (!is_pending(mailbox)) {
            count_wait(&channel->waits, waited_ns);
            return mailbox->answered_step == call->step->number ? mailbox->status : NM_STALE;
        }
        if (atomic_load(&runtime->stopped)) return NM_STOPPED;
        if (waited_ns >= channel->deadline_ns) return NM_TIMED_OUT;
        wait_for(runtime, signal, seen, spin_ns_after(runtime, waited_ns), channel->deadline_ns - waited_ns);
    }
}

enum { EXCHANGE_NUMBER_BITS = 16 };

static uint64_t mark_of(const NmExchange *exchange) {
    return (uint64_t)exchange->step->number << 32 | (uint32_t)exchange->stage << EXCHANGE_NUMBER_BITS |
           exchange->number;
}

/* A peer may be one exchange ahead. It is never in a later stage, since a stage ends only when all its workers have. */
static bool has_reached(const NmChannel *channel, int peer, uint64_t mark) {
    const uint64_t reached = atomic_load(&channel->presences[peer].mark);
    return reached >> EXCHANGE_NUMBER_BITS == mark >> EXCHANGE_NUMBER_BITS && reached >= mark;
}

/* A peer that has failed never comes. The other peers wait until they are stopped. */
static NmStatus first_failure(const NmExchange *exchange) {
    for (int i = 0; i < exchange->peer_count; i++) {
        Mailbox *mailbox = mailbox_of(exchange->channel, exchange->peers[i], exchange->channel->self);
        if (!is_pending(mailbox) && mailbox->status != NM_OK) return mailbox->status;
    }
    return NM_OK;
}

static NmStatus await_peer(NmRuntime *runtime, const NmExchange *exchange, int peer, int64_t started) {
    NmChannel *channel = exchange->channel;
    Signal *signal = signal_of(channel, channel->self);
    while (true) {
        const unsigned seen = signal_count(signal);
        const NmStatus failure = exchange->is_caller ? first_failure(exchange) : NM_OK;
        if (has_reached(channel, peer, mark_of(exchange))) return NM_OK;
        if (failure != NM_OK) return failure;
        if (atomic_load(&runtime->stopped)) return NM_STOPPED;
        const int64_t waited_ns = now_ns() - started;
        if (waited_ns >= channel->deadline_ns) return NM_TIMED_OUT;
        wait_for(runtime, signal, seen, runtime->spin ? LONGEST_SPIN_NS : 0, channel->deadline_ns - waited_ns);
    }
}

NmStatus channel_exchange(NmRuntime *runtime, const NmExchange *exchange) {
    NmChannel *channel = exchange->channel;
    const int64_t started = now_ns();
    atomic_store(&channel->presences[channel->self].mark, mark_of(exchange));
    for (int i = 0; i < exchange->peer_count; i++) signal_raise(signal_of(channel, exchange->peers[i]));
    for (int i = 0; i < exchange->peer_count; i++) {
        const NmStatus status = await_peer(runtime, exchange, exchange->peers[i], started);
        if (status != NM_OK) return status;
    }
    count_wait(&channel->waits, now_ns() - started);
    return NM_OK;
}
