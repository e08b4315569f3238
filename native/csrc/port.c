/* Calls between the workers of one host. They share a switchboard:
 *
 *   a bell for each worker | a mailbox for each [callee][caller]
 *
 * A mailbox carries one call at a time. The rows travel in buffers that both programs name. */
#include "bell.h"
#include "ops/ops.h"
#include <stdalign.h>
#include <stdlib.h>

enum { FIRST_BUCKET_NS = 10000, MOST_SPIN_NS = 30000000 };

typedef struct {
    alignas(CACHE_LINE) Bell bell;
} Door;

typedef struct {
    alignas(CACHE_LINE) atomic_uint sent;
    uint32_t epoch, step;
    int32_t program;
    alignas(CACHE_LINE) atomic_uint answered;
    uint32_t answered_step;
    NmStatus status;
} Mailbox;

struct NmChannel {
    Door *doors;
    Mailbox *mailboxes;
    int workers, self, program_count;
    uint32_t epoch;
    int64_t deadline_ns;
    NmProgram *const *programs;
    atomic_bool woken;
    NmWaits waits;
    int64_t sent_at[];
};

size_t nm_switchboard_bytes(int workers) { return workers * (sizeof(Door) + workers * sizeof(Mailbox)); }

NmChannel *nm_channel_new(void *switchboard, int workers, int self, uint32_t epoch, double deadline_s,
                          NmProgram *const *programs, int program_count) {
    NmChannel *port = calloc(1, sizeof *port + workers * sizeof(int64_t));
    if (!port) return NULL;
    port->doors = switchboard, port->mailboxes = (Mailbox *)(port->doors + workers);
    port->workers = workers, port->self = self, port->epoch = epoch, port->deadline_ns = deadline_s * 1e9;
    port->programs = programs, port->program_count = program_count;
    return port;
}

void nm_channel_free(NmChannel *port) { free(port); }

const NmWaits *nm_channel_waits(const NmChannel *port) { return &port->waits; }

static Mailbox *mailbox_of(const NmChannel *port, int callee, int caller) {
    return &port->mailboxes[callee * port->workers + caller];
}

static bool is_pending(Mailbox *mailbox) { return atomic_load(&mailbox->sent) != atomic_load(&mailbox->answered); }

/* The program number is taken from the mailbox while its call runs, so that a stage that waits for
 * its own shares does not answer the same call again. */
static void answer_calls(NmChannel *port, NmRuntime *runtime) {
    for (int caller = 0; caller < port->workers; caller++) {
        Mailbox *mailbox = mailbox_of(port, port->self, caller);
        if (!is_pending(mailbox) || mailbox->program < 0) continue;
        int program = mailbox->program;
        unsigned call = atomic_load(&mailbox->sent);
        mailbox->program = -1, mailbox->answered_step = mailbox->step;
        bool known = mailbox->epoch == port->epoch && program < port->program_count && port->programs[program];
        mailbox->status = known ? nm_run(runtime, port->programs[program]) : NM_STALE;
        atomic_store(&mailbox->answered, call);
        bell_ring(&port->doors[caller].bell);
    }
}

/* The gaps in a long step are long too, and waking a core that has gone to sleep can take a millisecond. */
static int64_t spin_after(const NmRuntime *runtime, int64_t worked_ns) {
    return !runtime->spin ? 0 : worked_ns < MOST_SPIN_NS ? SPIN_NS + worked_ns : MOST_SPIN_NS;
}

void nm_channel_serve(NmChannel *port, NmRuntime *runtime) {
    Bell *bell = &port->doors[port->self].bell;
    for (bool called = false;; called = true) {
        unsigned heard = bell_rings(bell);
        int64_t started = now_ns();
        answer_calls(port, runtime);
        if (atomic_exchange(&port->woken, false)) return;
        /* Until a call comes, leave the core to the orchestrator, which is preparing the next step. */
        bell_wait(bell, heard, called * spin_after(runtime, now_ns() - started), 0);
    }
}

void nm_channel_wake(NmChannel *port) {
    atomic_store(&port->woken, true);
    bell_ring(&port->doors[port->self].bell);
}

void send_call(const NmCall *call) {
    NmChannel *port = call->port;
    Mailbox *mailbox = mailbox_of(port, call->worker, port->self);
    mailbox->epoch = call->step->epoch, mailbox->step = call->step->number, mailbox->program = call->program;
    port->sent_at[call->worker] = now_ns();
    atomic_fetch_add(&mailbox->sent, 1);
    bell_ring(&port->doors[call->worker].bell);
}

static void note_wait(NmWaits *waits, int64_t nanoseconds) {
    int bucket = 0;
    while (bucket < NM_WAIT_BUCKETS - 1 && nanoseconds > (int64_t)FIRST_BUCKET_NS << bucket) bucket++;
    waits->counts[bucket]++, waits->nanoseconds += nanoseconds;
}

NmStatus await_answer(NmRuntime *runtime, const NmCall *call) {
    NmChannel *port = call->port;
    Mailbox *mailbox = mailbox_of(port, call->worker, port->self);
    Bell *bell = &port->doors[port->self].bell;
    for (;;) {
        unsigned heard = bell_rings(bell);
        answer_calls(port, runtime);
        int64_t waited = now_ns() - port->sent_at[call->worker];
        if (!is_pending(mailbox)) {
            note_wait(&port->waits, waited);
            return mailbox->answered_step == call->step->number ? mailbox->status : NM_STALE;
        }
        if (atomic_load(&runtime->stopped)) return NM_STOPPED;
        if (waited >= port->deadline_ns) return NM_TIMED_OUT;
        bell_wait(bell, heard, spin_after(runtime, waited), port->deadline_ns - waited);
    }
}
