/* Everything that Python sees. cffi reads this file too, so it holds declarations only. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

enum {
    NM_PANEL = 32,          /* output columns that are stored and multiplied together */
    NM_BLOCK = 32,          /* inputs that are decoded together */
    NM_PAGE = 32,           /* tokens in a page of the KV cache */
    NM_MAX_ROWS = 16384,    /* rows in a step */
    NM_MAX_OUTPUTS = 128,   /* sequences in a step, and rows that need logits */
    NM_MAX_RECENT = 1024,   /* tokens that the penalties look back on */
    NM_MAX_TOP = 20,        /* likeliest tokens that an output reports */
    NM_MAX_BIASES = 320,    /* tokens whose logits an output shifts */
    NM_RING = 16,           /* inputs that a recurrent state remembers */
    NM_MAX_GROUPS = 64,     /* of a router's experts */
    NM_MAX_PROJECTIONS = 8, /* matrices that one operation applies to the same rows */
    NM_MAX_STREAMS = 4,     /* places in memory that a thread reads side by side */
    NM_TYPES = 40,          /* one more than the largest NmType */
    NM_WAIT_BUCKETS = 20,   /* bucket i counts share calls of up to 10 us * 2^i */
};

typedef enum {
    NM_OK,
    NM_STOPPED,
    NM_TIMED_OUT,
    NM_NO_MEMORY,
    NM_STALE,
    NM_READ_FAILED,
    NM_DEVICE_FAILED,
} NmStatus;

/* ---- The CPU ---- */

/* In order of preference. */
typedef enum {
    NM_AMX,
    NM_AVX512_VNNI,
    NM_AVX512,
    NM_AVX_VNNI,
    NM_AVX2,
    NM_SSE4,
    NM_NEON,
    NM_PORTABLE,
    NM_ISAS,
} NmIsa;

/* NULL if this process can use the instruction set, or else the reason why it cannot. */
const char *nm_isa_obstacle(NmIsa isa);

/* Binds the future memory of this thread, and of the threads it starts. Returns 0 or an errno. */
int nm_bind_memory(const int *nodes, int count);

/* ---- The runtime: threads, kernels and scratch memory. One thread drives it. ---- */

typedef struct NmRuntime NmRuntime;

/* The calling thread is the first of the threads. With `cpus`, thread i is pinned to cpus[i].
 * `spin` says that nobody else uses those cores. Returns NULL if the system refuses. */
NmRuntime *nm_runtime_new(NmIsa isa, int threads, const int *cpus, bool spin);
void nm_runtime_free(NmRuntime *runtime);

/* Any thread may call this. Running and later programs return NM_STOPPED. */
void nm_runtime_stop(NmRuntime *runtime);

size_t nm_scratch_bytes(const NmRuntime *runtime);

/* How a thread reads weights for one row. No result depends on it. */
typedef struct {
    int32_t streams; /* from 1 to NM_MAX_STREAMS */
    int32_t lead;    /* bytes that each is prefetched beyond what is needed next */
} NmReading;

void nm_set_reading(NmRuntime *runtime, NmReading reading);
NmReading nm_reading(const NmRuntime *runtime);

typedef struct {
    double bytes_per_second, int8_ops_per_second; /* a multiply-add is two operations */
} NmPeakRates;

/* Of memory reads and of the vector unit. Takes about a second, and 1 GiB. */
NmStatus nm_measure_peak_rates(NmRuntime *runtime, NmPeakRates *limits);

/* The int8 operations a second of the tile unit, which the runtime must have. Takes about a second. */
double nm_measure_tile_limit(NmRuntime *runtime);

/* ---- Weights ---- */

/* GGUF's numbers. */
typedef enum {
    NM_F32 = 0,
    NM_F16 = 1,
    NM_Q4_0 = 2,
    NM_Q4_1 = 3,
    NM_Q5_0 = 6,
    NM_Q5_1 = 7,
    NM_Q8_0 = 8,
    NM_Q2_K = 10,
    NM_Q3_K = 11,
    NM_Q4_K = 12,
    NM_Q5_K = 13,
    NM_Q6_K = 14,
    NM_IQ2_XXS = 16,
    NM_IQ2_XS = 17,
    NM_IQ3_XXS = 18,
    NM_IQ1_S = 19,
    NM_IQ4_NL = 20,
    NM_IQ3_S = 21,
    NM_IQ2_S = 22,
    NM_IQ4_XS = 23,
    NM_IQ1_M = 29,
    NM_BF16 = 30,
    NM_MXFP4 = 39,
} NmType;

/* Maps `depth` inputs to `columns` outputs. `data` is packed as layout.h draws it, unless there is
 * a `stride`: then it has the file's layout, with that many bytes from one column to the next. */
typedef struct {
    uint8_t *data;
    NmType type;
    int32_t columns, depth;
    int64_t stride;
} NmMatrix;

/* Needed before an IQ1, IQ2 or IQ3 type is used: `count` values, entry after entry. */
void nm_set_codebook(NmType type, const int8_t *values, int count);

/* Where a matrix lies in a file, or in memory. A float source may fill an F32, Q8_0 or Q4_0 matrix. */
typedef struct {
    NmMatrix matrix;
    NmType type;
    int32_t file;
    int64_t offset;        /* of the first column's first weight */
    int64_t stride;        /* bytes from one column to the next */
    const uint8_t *memory; /* instead of the file */
} NmSource;

/* From this many rows on, a quantised type's products go to the tiles, if there are any. No result depends on it. */
void nm_set_tile_rows(NmRuntime *runtime, NmType type, int rows);
int nm_tile_rows(const NmRuntime *runtime, NmType type);

size_t nm_matrix_bytes(const NmMatrix *matrix); /* when packed */
NmStatus nm_load(NmRuntime *runtime, const NmSource *sources, int count);

/* What products with `bytes` of such weights reach: reading for one row, and arithmetic for many. */
NmStatus nm_measure_products(NmRuntime *runtime, NmType type, size_t bytes, NmPeakRates *reached);

/* ---- A step. It lies in shared memory, so it holds no pointers. ---- */

/* A sequence's recurrent state. Slot `source` has it as it was before position `settled`, and the
 * inputs since then. Slot `slot` gets it as it is before position `settles`, or after the last row. */
typedef struct {
    int32_t source, slot, settled, settles;
} NmState;

/* Consecutive rows of one sequence. Its page table starts at NmStep.pages[first_page]. */
typedef struct {
    int32_t first_row, rows, position, first_page;
    NmState state;
} NmSequence;

typedef struct {
    float temperature, top_p, min_p, repeat_penalty, frequency_penalty, presence_penalty;
    int32_t top_k;
    uint64_t seed;
} NmSampling;

typedef struct {
    int32_t token;
    float value;
} NmTokenValue;

/* A row that needs logits. With a target it is scored into `logprob`, else sampled into `token`. */
typedef struct {
    int32_t row, position, target, token;
    float logprob;
    NmSampling sampling;
    int32_t mask_at; /* in NmStep.pages: a bit for each token that may be sampled. 0 if all may. */
    bool explains;   /* a sampled token gets its `logprob`, and `top` the likeliest tokens' */
    int32_t top_count, bias_count, recent_count;
    NmTokenValue top[NM_MAX_TOP], biases[NM_MAX_BIASES];
    int32_t recent[NM_MAX_RECENT];
} NmOutput;

typedef struct {
    uint32_t epoch, number;
    int32_t rows, sequence_count, output_count;
    NmSequence sequences[NM_MAX_OUTPUTS];
    NmOutput outputs[NM_MAX_OUTPUTS];
    int32_t tokens[NM_MAX_ROWS];
    int32_t pages[]; /* the page tables, and then the masks */
} NmStep;

/* `count` is read at replay. The stride is a multiple of NM_BLOCK, and the padding holds zeros. */
typedef struct {
    float *data;
    const int32_t *count;
    int32_t width, stride;
} NmRows;

/* ---- Hand-offs between the workers of one host ---- */

typedef struct NmChannel NmChannel;
typedef struct NmProgram NmProgram;

size_t nm_switchboard_bytes(int workers);

/* Other workers call programs[i] by its index i. The array must outlive the port. */
NmChannel *nm_channel_new(void *switchboard, int workers, int self, uint32_t epoch, double deadline_s,
                          NmProgram *const *programs, int program_count);
void nm_channel_free(NmChannel *port);

/* Answers calls until nm_channel_wake, which any thread may call. */
void nm_channel_serve(NmChannel *port, NmRuntime *runtime);
void nm_channel_wake(NmChannel *port);

/* ---- Operations, recorded once and replayed ---- */

typedef struct {
    const NmStep *step;
    NmMatrix table; /* a column per token, from `first_token` on. Other tokens get zeros. */
    int32_t first_token;
    float scale;
    NmRows out;
} NmEmbed;

/* RMS norm of each run of `size` values in a row. */
typedef struct {
    NmRows in, out;
    const float *weight;
    int32_t size;
    float epsilon;
} NmNorm;

/* With `heads` above 1, a row is so many heads, and each meets its own part of the columns. Those
 * parts are whole panels, and the heads whole blocks. Biases are padded to whole panels. */
typedef struct {
    NmRows in;
    int32_t count;
    NmMatrix matrices[NM_MAX_PROJECTIONS];
    NmRows outs[NM_MAX_PROJECTIONS];
    const float *biases[NM_MAX_PROJECTIONS];
    int32_t heads;
} NmProject;

/* `angles` has room for 2 * size floats a row. The first layer to run in a step fills it. */
typedef struct {
    const float *frequencies; /* size / 2 of them */
    int32_t size;
    bool adjacent; /* pairs are (2i, 2i + 1), not (i, i + size / 2) */
    float magnitude;
    float *angles;
    uint32_t filled_in_step;
} NmRope;

/* A latent cache holds only the keys, whose first values are the values. It has `value_type`. */
typedef struct {
    uint8_t *data;
    int32_t heads, head_size;
    NmType key_type, value_type; /* F16, Q8_0 or Q4_0 */
    bool is_latent;
} NmCache;

size_t nm_cache_page_bytes(const NmCache *cache);

/* Rotates queries and keys in place, caches keys and values, and attends. */
typedef struct {
    const NmStep *step;
    NmRows queries, keys, values, out;
    NmCache cache;
    float scale;
    NmRope *rope;
    int32_t rope_at;    /* in each head */
    int32_t window;     /* 0 for none */
    const float *sinks; /* if any: for each query head, a score that has no value */
    bool is_precise;    /* Tiles then keep all the bits of the cache's halves, at three times the work. */
} NmAttend;

/* A gated delta-net. A row of `in` is
 *
 *   queries [key heads][size] | keys, the same | values [value heads][size] | alphas | betas
 *
 * of which all but the last two go through a convolution over time. */
typedef struct {
    const NmStep *step;
    NmRows in, out;
    int32_t key_heads, value_heads, head_size, taps;
    bool is_tiled;
    const float *filter;          /* [tap][value], the oldest tap first */
    const float *rates, *offsets; /* a head's state decays by exp(rate * softplus(alpha + offset)) */
    float *slots;
} NmDeltaNet;

size_t nm_slot_bytes(const NmDeltaNet *op);

typedef struct {
    int32_t expert;
    float weight;
} NmRoute;

/* A softmax or a sigmoid over the logits, of which the top_k go to `routes`, an NmRoute each. */
typedef struct {
    NmRows logits, routes;
    int32_t top_k, groups, used_groups;
    bool normalise, is_sigmoid;
    float scale;
    const float *preferences; /* if any: added for choosing, but not to the weights */
    uint64_t *expert_tokens;
} NmRouting;

/* An expert that this worker does not hold has no columns in `gate`. */
typedef struct {
    NmMatrix gate, up, down;
    const float *gate_bias, *up_bias, *down_bias;
} NmExpert;

/* With a limit: gate * sigmoid(slope * gate) * (up + 1), with the gate below it and up within it. */
typedef struct {
    float limit, slope;
} NmClamp;

typedef struct {
    NmRows in, routes, out;
    int32_t top_k, expert_count;
    const NmExpert *experts;
    NmClamp clamp;
} NmExperts;

/* out *= sigmoid(in), and with `is_silu` also by in */
typedef struct {
    NmRows in, out;
    bool is_silu;
} NmGate;

/* From each of a row's `runs` runs, `size` values at `in_at` go to `out_at` of that run of `out`. */
typedef struct {
    NmRows in, out;
    int32_t runs, size, in_at, out_at;
} NmSplice;

/* out += scale * in */
typedef struct {
    NmRows in, out;
    float scale;
} NmAdd;

/* With a step, copies just the rows that need logits. */
typedef struct {
    NmRows in, out;
    const NmStep *step;
} NmCopy;

typedef struct {
    NmStep *step;
    NmRows logits;
    float scale;
} NmSample;

typedef struct {
    NmChannel *port;
    const NmStep *step;
    int32_t worker, program;
} NmCall;

/* Runs `many` if the step has at least `least` rows, and otherwise `few`. */
typedef struct {
    const NmStep *step;
    int32_t least;
    const NmProgram *few, *many;
} NmBranch;

/* Work that is done elsewhere, such as on a GPU. */
typedef struct {
    NmStatus (*function)(void);
} NmCallback;

typedef enum {
    NM_EMBED,
    NM_NORM,
    NM_PROJECT,
    NM_ATTEND,
    NM_DELTA_NET,
    NM_ROUTE,
    NM_EXPERTS,
    NM_ADD,
    NM_GATE,
    NM_SPLICE,
    NM_COPY,
    NM_SAMPLE,
    NM_SEND, /* both take an NmCall */
    NM_WAIT,
    NM_BRANCH,
    NM_CALLBACK,
} NmKind;

/* Running totals. Multiply-adds leave out padding. */
typedef struct {
    uint64_t calls, nanoseconds, weight_bytes, cache_bytes, vector_macs, tile_macs;
} NmCounter;

typedef struct {
    NmKind kind;
    const void *arguments;
    NmCounter *counter;
} NmOp;

struct NmProgram {
    const NmOp *ops;
    int32_t count;
};

NmStatus nm_run(NmRuntime *runtime, const NmProgram *program);

/* What a sampling output needs to go on from step to step. */
typedef struct {
    int32_t *tokens;       /* gets one for each step */
    const int32_t *forced; /* if there are any, they replace the sampled tokens */
    const int32_t *stop_tokens;
    int32_t stop_count;
    int32_t window; /* how many tokens the penalties see; 0 without penalties */
} NmFeed;

typedef struct {
    const NmProgram *program;
    NmStep *step;        /* the first, already written */
    const NmFeed *feeds; /* one for each output */
    int32_t steps, done;
    uint64_t number;
    const volatile uint64_t *recalled; /* another thread ends the grant by raising it to `number` */
    bool is_over;
} NmMultiStep;

/* Runs steps until the grant is over or the time is up, and at least one. */
NmStatus nm_run_steps(NmRuntime *runtime, NmMultiStep *grant, double seconds);

/* Times from send to answer. The last bucket also takes everything longer. */
typedef struct {
    uint64_t counts[NM_WAIT_BUCKETS], nanoseconds;
} NmWaits;

const NmWaits *nm_channel_waits(const NmChannel *port);

#pragma GCC visibility pop
