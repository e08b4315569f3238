/* Everything that Python sees. cffi reads this file too, so it holds only declarations. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

enum {
    NM_PANEL = 32,        /* output columns that are stored and multiplied together */
    NM_BLOCK = 32,        /* inputs that are decoded together, as in the smallest quantisation blocks */
    NM_PAGE = 32,         /* tokens in a page of the KV cache */
    NM_MAX_ROWS = 16384,  /* rows in a step */
    NM_MAX_OUTPUTS = 128, /* sequences in a step, and rows that need logits */
    NM_MAX_CANVAS = 512,  /* rows that need logits, for a diffusion model */
    NM_MAX_RECENT = 8192, /* tokens that the penalties look back on */
    NM_MAX_TOP = 20,      /* likeliest tokens that an output reports */
    NM_MAX_BIASES = 320,  /* tokens whose logits an output shifts */
    NM_RING = 24,         /* inputs that a recurrent state remembers */
    NM_MAX_RESIDUALS = 8, /* residual streams */
    NM_MAX_RATIO = 128,   /* tokens that are pooled into an entry */
    NM_MAX_ENTRY_SIZE = 512,
    NM_MAX_GROUPS = 64,     /* groups of a router's experts */
    NM_MAX_PROJECTIONS = 8, /* matrices that one operation applies to the same rows */
    NM_MAX_STREAMS = 4,     /* places in memory that a thread reads side by side */
    NM_TYPES = 40,          /* one more than the largest NmType */
    NM_WAIT_BUCKETS = 20,   /* bucket i counts calls to shards that took up to 10 us * 2^i */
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

/* The instruction sets, in order of preference. */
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

/* Returns NULL if this process can use the instruction set, or else the reason why it cannot. */
const char *nm_isa_obstacle(NmIsa isa);

/* Returns whether the CPU has the instruction set, but this build of the library does not. */
bool nm_isa_is_left_out(NmIsa isa);

/* Binds the future memory of this thread, and of the threads it starts. Returns 0 or an errno. */
int nm_bind_memory(const int *nodes, int count);

/* ---- The runtime: threads, kernels and scratch memory. One thread drives it. ---- */

typedef struct NmRuntime NmRuntime;

typedef struct {
    int32_t number;
    int32_t cache; /* CPUs that share their last-level cache have the same value here. */
} NmCpu;

/* The calling thread is the first of the threads. With `cpus`, thread i is pinned to cpus[i], and neighbours with the
 * same cache take work from each other first.
 * `spin` says that nobody else uses those cores. Returns NULL if the system refuses. */
NmRuntime *nm_runtime_new(NmIsa isa, int threads, const NmCpu *cpus, bool spin);
void nm_runtime_free(NmRuntime *runtime);

/* Any thread may call this. Running and later programs return NM_STOPPED. */
void nm_runtime_stop(NmRuntime *runtime);
void nm_runtime_resume(NmRuntime *runtime);

/* A process can fork only while it has no other threads. Nothing may run between these two calls. The second returns
 * false if the system refuses. */
void nm_runtime_end_threads(NmRuntime *runtime);
bool nm_runtime_start_threads(NmRuntime *runtime, const NmCpu *cpus);

size_t nm_scratch_bytes(const NmRuntime *runtime);

/* Imagined threads, which bound what more cores than the machine has could gain. One real thread does every piece of
 * work and times it, and the pieces are then dealt as the pool deals them. Barriers and memory cost nothing.
 *
 * A run is a series of stretches: the pieces, and the serial work between jobs. Several runs of the same step may share
 * `best_ns`, so that each stretch counts with its best time. All the other fields start from zero in each run. */
typedef struct {
    int32_t threads;
    int64_t *best_ns;
    int64_t capacity;
    int64_t stretches; /* If this passes the capacity, the later stretches count with their latest time. */
    int64_t stretch_start_ns;
    int64_t clock_ns, serial_ns;
} NmImagination;

/* From now on, the counters of a runtime that has one thread show imagined time. */
void nm_imagine(NmRuntime *runtime, NmImagination *imagination);

/* How a thread reads weights for one row. No result depends on it. */
typedef struct {
    int32_t streams; /* This is from 1 to NM_MAX_STREAMS. */
    int32_t lead;    /* Each stream is prefetched so many bytes beyond what is needed next. */
} NmReading;

void nm_set_reading(NmRuntime *runtime, NmReading reading);
NmReading nm_reading(const NmRuntime *runtime);

typedef struct {
    double bytes_per_second;
    double int8_ops_per_second; /* A multiply-add is two operations. */
} NmPeakRates;

/* Measures memory reads and the vector unit. This takes about a second, and 1 GiB. */
NmStatus nm_measure_peak_rates(NmRuntime *runtime, NmPeakRates *peaks);

/* Returns the int8 operations a second of the tile unit, which the runtime must have. This takes about a second. */
double nm_measure_tile_limit(NmRuntime *runtime);

/* ---- Weights ---- */

/* The weight types have the numbers that GGUF gives them. */
typedef enum {
    NM_F32 = 0,
    NM_F16 = 1,
    NM_Q4_0 = 2,
    NM_Q4_1 = 3,
    NM_FP4_H = 4, /* No file has this type or the next. weight_types.py has their layouts. */
    NM_Q2_H = 5,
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

/* Maps `depth` inputs to `columns` outputs. `data` is packed as kernels/layout.h draws it, unless there is a
 * `stride`. Then it has the file's layout, with that many bytes from one column to the next. */
typedef struct {
    uint8_t *data;
    NmType type;
    int32_t columns, depth;
    int64_t stride;
} NmMatrix;

/* This must be called before an IQ1, IQ2 or IQ3 type is used. It takes `count` values, entry after entry. */
void nm_set_codebook(NmType type, const int8_t *values, int count);

/* Where a matrix lies in a file, or in memory. A float source may fill an F32, Q8_0 or Q4_0 matrix. */
typedef struct {
    NmMatrix matrix;
    NmType type;
    int32_t file;
    int64_t offset;        /* The first column's first weight is at this byte. */
    int64_t stride;        /* Columns are this many bytes apart. */
    const uint8_t *memory; /* Unless this is NULL, it is read instead of the file. */
} NmSource;

/* From this many rows on, a quantised type's products go to the tiles, if there are any. No result depends on it. */
void nm_set_tile_rows(NmRuntime *runtime, NmType type, int rows);
int nm_tile_rows(const NmRuntime *runtime, NmType type);

/* Returns the matrix's size when it is packed. */
size_t nm_matrix_bytes(const NmMatrix *matrix);
NmStatus nm_load(NmRuntime *runtime, const NmSource *sources, int count);

/* A dispatch of WebGPU, and the three functions of its C interface that encode one. */
typedef struct {
    void *pipeline, *bind_group;
    uint32_t workgroups[3];
} NmDispatch;

typedef struct {
    void (*set_pipeline)(void *pass, void *pipeline);
    void (*set_bind_group)(void *pass, uint32_t index, void *group, size_t offset_count, const uint32_t *offsets);
    void (*dispatch)(void *pass, uint32_t x, uint32_t y, uint32_t z);
} NmEncoder;

void nm_encode_dispatches(const NmEncoder *encoder, void *pass, const NmDispatch *dispatches, int count);

/* Measures what products with `bytes` of such weights reach: reading for one row, and arithmetic for many. */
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
    int32_t rope_shift; /* Pictures take fewer positions than rows, so a rope that has axes adds this to a position. */
} NmSequence;

/* Where a row is, in a step that has pictures or a canvas. */
typedef struct {
    int32_t axes[3];  /* A rope that has axes turns by these: the position in the text, the row, and the column. */
    int32_t sight;    /* In a layer that sees ahead, this is the last position that the row sees. */
    int32_t anchor;   /* In such a layer, the row has the window of this position. */
    int32_t is_given; /* The step has values for it, since it belongs to a picture or a canvas. */
} NmPlace;

typedef enum {
    NM_PENALTIES,
    NM_DRY,
    NM_TOP_N_SIGMA,
    NM_TOP_K,
    NM_TYP_P,
    NM_TOP_P,
    NM_MIN_P,
    NM_XTC,
    NM_TEMPERATURE,
    NM_MIROSTAT_1,
    NM_MIROSTAT_2,
    NM_SAMPLERS,
} NmSampler;

/* inference.proto explains the settings. */
typedef struct {
    NmSampler chain[NM_SAMPLERS];
    int32_t chain_length;
    float temperature, top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold;
    float repeat_penalty, frequency_penalty, presence_penalty, dry_multiplier, dry_base, mirostat_tau, mirostat_eta;
    int32_t top_k, repeat_last_n, dry_allowed_length, dry_penalty_last_n, mirostat;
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
    int32_t mask_at;          /* NmStep.pages has here a bit for each token that may be sampled. With 0, all may. */
    int32_t breakers_at;      /* It has here a bit for each of DRY's sequence breakers. With 0, there are none. */
    float surprise_limit;     /* Mirostat allows so many bits of surprise. Sampling a token updates this. */
    bool wants_logprobs;      /* A sampled token then gets its `logprob`. `top` gets the likeliest tokens either way. */
    float canvas_temperature; /* Above 0, the row is a canvas's. Its probabilities are taken at this temperature. */
    float entropy;            /* A canvas's row gets this, in nats. */
    int32_t top_count, bias_count, recent_count;
    NmTokenValue top[NM_MAX_TOP];
    NmTokenValue biases[NM_MAX_BIASES];
    int32_t recent[NM_MAX_RECENT];
} NmOutput;

typedef struct {
    uint32_t epoch, number;
    int32_t rows, sequence_count, output_count;
    int32_t window_tables_at; /* For layers that have a window, each page table lies this much further on. */
    int32_t has_places;
    NmSequence sequences[NM_MAX_OUTPUTS];
    NmOutput outputs[NM_MAX_CANVAS];
    int32_t tokens[NM_MAX_ROWS];
    NmPlace places[NM_MAX_ROWS];
    int32_t pages[]; /* The page tables come first, and then the masks. */
} NmStep;

/* `count` is read at replay. The stride is a multiple of NM_BLOCK, and the padding holds zeros. */
typedef struct {
    float *data;
    const int32_t *count;
    int32_t width, stride;
} NmRows;

/* ---- Calls between the workers of one host ---- */

typedef struct NmChannel NmChannel;
typedef struct NmProgram NmProgram;

size_t nm_switchboard_bytes(int workers);

/* Other workers call programs[i] by its index i. The array must outlive the channel. */
NmChannel *nm_channel_new(void *switchboard, int workers, int self, uint32_t epoch, double deadline_s,
                          NmProgram *const *programs, int program_count);
void nm_channel_free(NmChannel *channel);

/* Forgets every call to this worker, and takes only calls of this epoch from now on. No worker may be in a step. */
void nm_channel_restart(NmChannel *channel, uint32_t epoch);

/* Answers calls until nm_channel_wake, which any thread may call. */
void nm_channel_serve(NmChannel *channel, NmRuntime *runtime);
void nm_channel_wake(NmChannel *channel);

/* ---- Operations, recorded once and replayed ---- */

typedef struct {
    const NmStep *step;
    NmMatrix table; /* This has a column for each token from `first_token` on. Other tokens get zeros. */
    int32_t first_token;
    float scale;
    NmRows out;
} NmEmbed;

/* Copies the rows whose places are given, from `at` on. Other rows are left as they are, or are cleared. */
typedef struct {
    const NmStep *step;
    NmRows given, out;
    int32_t at;
    bool keeps_text;
} NmInsert;

/* Applies the GELU that is approximated by tanh, in place. */
typedef struct {
    NmRows rows;
} NmGelu;

/* Applies an RMS norm to each `size` consecutive values of a row. The weight repeats along the row. */
typedef struct {
    NmRows in, out;
    const float *weight;
    int32_t size, weight_size;
    float epsilon;
    const float *bias; /* Unless this is NULL, the norm is a layer norm: the mean is first taken away. */
} NmNorm;

/* With `heads` above 1, a row is so many heads, and each head meets its own range of the columns. Those ranges are
 * whole panels, and a head's size is a multiple of NM_BLOCK. Biases are padded to whole panels. */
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
    const float *frequencies; /* There are size / 2 of them. */
    int32_t size;
    bool adjacent; /* Pairs are then (2i, 2i + 1) instead of (i, i + size / 2). */
    float magnitude;
    float *angles;
    const int32_t *axes; /* Unless this is NULL, it has each pair's index into NmPlace.axes. */
    uint32_t filled_in_step;
} NmRope;

/* Rotates each head of the rows, in place. */
typedef struct {
    const NmStep *step;
    NmRows rows;
    NmRope *rope;
    int32_t head_size, rope_at;
} NmRotate;

/* A latent cache holds only the keys, whose first values are the values. It has `value_type`. */
typedef struct {
    uint8_t *data;
    int32_t heads, head_size, value_size;
    NmType key_type, value_type; /* Each is F16, Q8_0 or Q4_0. */
    bool is_latent;
    bool has_key_rows; /* The keys are laid out as the values are, so that single tokens can be gathered. */
} NmCache;

size_t nm_cache_page_bytes(const NmCache *cache);

/* Unless the weight is NULL, each head gets an RMS norm. */
typedef struct {
    const float *weight;
    float epsilon;
} NmHeadNorm;

/* Each slot has a ring of a sequence's last rows. */
typedef struct {
    float *slots;
    int32_t rows;
} NmHistory;

/* Adds the step's rows to a history. This comes after all that look back on it. */
typedef struct {
    const NmStep *step;
    NmRows in;
    NmHistory history;
} NmRemember;

/* A model's last hidden states, for multi-token prediction. They are BF16, and lie as [page][token][width].
 * NM_KEEP_STATES stores each row at its position. NM_RECALL_STATES gives each row the state of the position before. */
typedef struct {
    const NmStep *step;
    NmRows rows;
    bool only_outputs;
    uint16_t *pages;
} NmHiddenStates;

/* Pages of entries, each of which stands for `ratio` tokens. The size is a multiple of NM_BLOCK. */
typedef struct {
    uint16_t *data;
    int32_t ratio, size;
} NmEntries;

/* Pools each `ratio` rows, norms the result, rotates it to the first row's position, and stores it as an entry.
 *
 * Without `place_logits`, it takes the mean. With them, a row's values are followed by as many logits, and each channel
 * takes a softmax over the tokens. */
typedef struct {
    const NmStep *step;
    NmRows in;
    NmHistory history;
    NmEntries entries;
    const float *place_logits; /* This is [ratio][values], and is added to the logits. */
    bool overlaps;
    NmHeadNorm norm;
    const NmRope *rope;
    int32_t rope_at;
} NmPool;

/* Writes the numbers of each row's best entries, as int32. An entry scores the sum over the heads of
 * weight * relu(query . entry). Without `weights`, all are 1. */
typedef struct {
    const NmStep *step;
    NmRows queries, weights, out;
    NmEntries entries;
    bool is_precise;
} NmChoose;

/* What sparse attention sees. gather.h explains it. With a window, there is no KV cache: the keys are rotated already,
 * and the history has the earlier ones. Without `choices`, every entry is seen. */
typedef struct {
    NmRows choices;
    NmEntries entries;
    int32_t window;
    NmHistory history;
} NmSparse;

/* Norms and rotates the queries and the keys, caches the keys and the values, and attends. */
typedef struct {
    const NmStep *step;
    NmRows queries, keys, values, out;
    NmCache cache;
    float scale;
    NmRope *rope;
    int32_t rope_at;    /* The rotated values begin here in each head. */
    int32_t window;     /* With 0, a token sees its whole context. */
    const float *sinks; /* Unless this is NULL, it gives each query head a score that has no value. */
    bool is_precise;    /* Tiles then keep all the bits of the cache's halves, at three times the work. */
    NmHeadNorm query_norm, key_norm;
    /* With several parts, workers take turns at each context's partitions, and this one has turn number `part`. It also
     * writes the logarithm of each head's softmax sum, by which an NmReweigh then scales its output. */
    int32_t part, parts;
    NmRows log_sums;
    NmSparse sparse;
    bool sees_ahead; /* A row then sees as far as its NmPlace says. */
} NmAttend;

/* Scales each head of `rows`, which is attention over one part of a context, by that part's share of the whole. */
typedef struct {
    NmRows rows;
    NmRows log_sums;
    float *const *all_log_sums; /* Each part has one, laid out like `log_sums`. */
    int32_t parts;
} NmReweigh;

/* How a recurrent layer's state decays, and what it gains. */
typedef enum {
    NM_GATED_DELTA,   /* A head's logarithm of decay is rate * softplus(alpha + offset). */
    NM_CHANNEL_DELTA, /* Each channel of a key has an alpha, and lowest_log_decay * sigmoid(-rate * (alpha + offset)).
                       */
    NM_MAMBA,         /* It decays as NM_GATED_DELTA does. That softplus is also its beta, and there are no others. */
} NmRule;

/* A recurrent layer. A row of `in` is
 *
 *   queries [key heads][key size] | keys, the same | values [value heads][value size] | alphas | betas
 *
 * of which all but the last two go through a convolution over time. */
typedef struct {
    const NmStep *step;
    NmRows in, out;
    NmRule rule;
    int32_t key_heads, value_heads, key_size, value_size, taps;
    bool is_tiled;
    const float *filter; /* This is [tap][value], with the oldest tap first. */
    const float *bias;   /* The convolution may have one. */
    const float *rates, *offsets;
    const float *skips; /* Unless this is NULL, so much of each head's values goes straight to its output. */
    float lowest_log_decay;
    float *slots;
    NmHeadNorm norm; /* With this norm, each head of the output is also multiplied by its gates' sigmoid or SiLU. */
    NmRows gates;
    bool gates_by_silu;
} NmRecur;

typedef struct {
    int32_t expert;
    float weight;
} NmRoute;

typedef enum { NM_SOFTMAX, NM_SIGMOID, NM_ROOT_SOFTPLUS } NmScoring;

/* Turns the logits into scores, and writes an NmRoute for each of the top_k to `routes`. */
typedef struct {
    NmRows logits, routes;
    int32_t top_k, groups, used_groups;
    bool normalise;
    NmScoring scoring;
    float scale;
    const float *preferences; /* Unless this is NULL, it is added for ranking the experts, but not to the weights. */
    uint64_t *expert_tokens;
    NmRows given; /* If these rows exist, they have each row's experts as floats, and the logits only weigh those. */
} NmRouting;

/* An expert that this worker does not hold has no columns in `gate`. With NM_SQUARED_RELU, there is no `up`. */
typedef struct {
    NmMatrix gate, up, down;
    const float *gate_bias, *up_bias, *down_bias;
} NmExpert;

typedef enum {
    NM_SWIGLU,         /* This is gate * sigmoid(gate) * up. */
    NM_CLAMPED_SWIGLU, /* This is gate * sigmoid(slope * gate) * (up + 1), with gate below the limit and up within it.
                        */
    NM_GEGLU,          /* This is gelu(gate) * up, with the GELU that is approximated by tanh. */
    NM_LIMITED_SWIGLU, /* This is NM_SWIGLU, with gate below the limit and up within it. */
    NM_LIMITED_SILU,   /* This is NM_SWIGLU, with the SiLU of gate below the limit and up within it. */
    NM_SQUARED_RELU,   /* This is the square of max(gate, 0). */
} NmActivationKind;

typedef struct {
    NmActivationKind kind;
    float limit, slope;
} NmActivation;

/* An expert that lies in its file, and has a slot of an NmExpertStore while it is much used. */
typedef struct {
    NmExpert *expert;
    NmSource sources[3]; /* These are its matrices, without their data. Their files may be opened for direct reads. */
    int32_t source_count;
    uint8_t *slot; /* This is NULL while it is not in memory. */
    float use;     /* This is the fraction of recent rows that were routed to it. */
    uint64_t last_call;
} NmStoredExpert;

/* Memory for as many of a worker's experts as fit. It has a slot for every expert of any one layer. */
typedef struct {
    uint8_t *slots;
    int64_t slot_bytes;
    int32_t slot_count, used_slots;
    NmStoredExpert **owners; /* There is one for each slot. */
    uint8_t *staging;        /* Files are read into this, which is aligned to a page and holds at least one expert. */
    int64_t staging_bytes;
    float memory_rows; /* A row's routes fade from `use` over about this many later rows. */
    uint64_t calls, queries, hits, read_bytes;
    void *reader; /* The first read makes this. */
} NmExpertStore;

/* Frees what reading has needed. */
void nm_close_store(NmExpertStore *store);

typedef struct {
    NmRows in, routes, out;
    int32_t top_k, expert_count;
    const NmExpert *experts;
    NmActivation activation;
    const NmExpert *shared; /* Unless this is NULL, every row also meets it, with the weight of one shared route. */
    NmRows shared_routes;
    const uint8_t *are_elsewhere; /* Unless this is NULL, it marks the experts that a GPU runs from its cache. */
    uint32_t *routed_rows;        /* Unless this is NULL, it counts each expert's rows for that cache. */
    NmExpertStore *store;         /* Unless this is NULL, the experts are those of `stored`. */
    NmStoredExpert *stored;
} NmExperts;

/* Multiplies `out` by sigmoid(in), and with `is_silu` also by `in`. If `in` is narrower, it has a value for each head.
 */
typedef struct {
    NmRows in, out;
    bool is_silu;
} NmGate;

/* Sums a row's streams, each times its sigmoid gate. There is a gate for each value, or one for each stream, which
 * gains `epsilon`. Without gates, this is the mean. */
typedef struct {
    NmRows in, gates, out;
    float epsilon;
} NmMergeStreams;

/* Adds 2 * sigmoid(gate) * addend to each stream. With `iterations`, the gates are followed by a square of logits, by
 * which the streams are first mixed. */
typedef struct {
    NmRows rows, addend, gates;
    int32_t gates_at, iterations;
    float epsilon;
} NmUpdateStreams;

/* Gives each stream the values, times a sigmoid of how well that stream of `in` matches its key. */
typedef struct {
    NmRows in, keys, values, out;
} NmMatchStreams;

/* The SiLU of a causal convolution over time, whose taps are `dilation` tokens apart. */
typedef struct {
    const NmStep *step;
    NmRows in, out;
    NmHistory history;
    const float *filter; /* This is [tap][value], with the oldest tap first. */
    int32_t taps, dilation;
} NmConvolve;

/* Each head hashes the n-gram that ends at a row, and reads that column of a table. It also writes each row's token. */
typedef struct {
    const NmStep *step;
    NmRows tokens, out;
    NmHistory history;
    const NmMatrix *parts; /* The table is these matrices, one after another, in the file's layout. */
    int32_t heads, heads_per_order, separator;
    const uint64_t *multipliers, *offsets, *sizes;
} NmNGrams;

/* From each of a row's `runs` runs, `size` values at `in_at` go to `out_at` of that run of `out`. */
typedef struct {
    NmRows in, out;
    int32_t runs, size, in_at, out_at;
} NmSplice;

/* Adds scale * in to `out`. */
typedef struct {
    NmRows in, out;
    float scale;
} NmAdd;

/* Adds rows of the shape of `out`, in their order. */
typedef struct {
    const float *const *terms;
    int32_t count;
    NmRows out;
    bool accumulates; /* The sum, times `scale`, is then added to what `out` has. */
    float scale;
} NmSum;

/* NM_SCALE multiplies rows by the first factor. NM_SCALE_ROUTES multiplies each route's weight by its expert's. */
typedef struct {
    NmRows rows;
    const float *factors;
    const NmStep *step; /* With this, NM_SCALE takes the second factor for the rows whose places are given. */
} NmScale;

/* Replaces each value by limit * tanh(value / limit). */
typedef struct {
    NmRows rows;
    float limit;
} NmSoftCap;

/* With a step, copies just the rows that need logits. */
typedef struct {
    NmRows in, out;
    const NmStep *step;
} NmCopy;

typedef struct {
    NmStep *step;
    NmRows logits;
    float scale;
    float probability_scale; /* Above 0, the logits of a canvas's rows become their probabilities, times this. */
} NmSample;

typedef struct {
    NmChannel *channel;
    const NmStep *step;
    int32_t worker, program;
} NmCall;

/* The workers of a team each write a partial result, say so, and wait until all the others have. */
typedef struct {
    NmChannel *channel;
    const NmStep *step;
    const int32_t *peers;
    int32_t peer_count;
    uint16_t stage;  /* This tells the stage from all others, in every model. */
    uint16_t number; /* This counts the stage's exchanges. */
    bool is_caller;  /* This worker has called the others, so it learns of their failures. */
} NmExchange;

/* Runs `many` if the step has at least `least` rows, and otherwise `few`. */
typedef struct {
    const NmStep *step;
    int32_t least;
    const NmProgram *few, *many;
} NmBranch;

/* Chooses how many of the runtime's threads take part, by the step's rows. */
typedef struct {
    const NmStep *step;
    int32_t for_one_row, for_more_rows;
} NmThreads;

/* Work that is done elsewhere, such as on a GPU. */
typedef struct {
    NmStatus (*function)(void);
} NmCallback;

typedef enum {
    NM_EMBED,
    NM_NORM,
    NM_PROJECT,
    NM_ATTEND,
    NM_ROTATE,
    NM_REMEMBER,
    NM_KEEP_STATES,
    NM_RECALL_STATES,
    NM_POOL,
    NM_CHOOSE,
    NM_RECUR,
    NM_CONVOLVE,
    NM_NGRAMS,
    NM_MERGE_STREAMS,
    NM_UPDATE_STREAMS,
    NM_MATCH_STREAMS,
    NM_ROUTE,
    NM_SCALE_ROUTES,
    NM_EXPERTS,
    NM_ADD,
    NM_SUM,
    NM_SCALE,
    NM_SOFT_CAP,
    NM_INSERT,
    NM_GELU,
    NM_GATE,
    NM_REWEIGH,
    NM_SPLICE,
    NM_COPY,
    NM_SAMPLE,
    NM_SEND, /* This and NM_WAIT take an NmCall. */
    NM_WAIT,
    NM_EXCHANGE,
    NM_BRANCH,
    NM_THREADS,
    NM_CALLBACK,
} NmKind;

/* Running totals. Multiply-adds leave out padding. */
typedef struct {
    uint64_t calls, nanoseconds, weight_bytes, cache_bytes, vector_macs, tile_macs, barriers;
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
    int32_t *tokens;       /* This gets a token for each step. */
    const int32_t *forced; /* Unless this is NULL, its tokens replace the sampled tokens. */
    const int32_t *stop_tokens;
    int32_t stop_count;
    int32_t window; /* The penalties see so many tokens. It is 0 without penalties. */
} NmFeed;

/* A step, and how many steps in all the worker may take by itself. */
typedef struct {
    const NmProgram *program;
    NmStep *step;        /* The caller writes the first step here. */
    const NmFeed *feeds; /* There is one for each output. */
    int32_t steps, done;
    uint64_t number;
    const volatile uint64_t *interrupted; /* Another thread ends the multi-step by raising this to `number`. */
    bool is_over;
} NmMultiStep;

/* Runs at least one step, and goes on until the multi-step is over or the time is up. */
NmStatus nm_run_steps(NmRuntime *runtime, NmMultiStep *multi_step, double seconds);

/* A histogram of the times from a call to its answer. The last bucket also takes everything longer. */
typedef struct {
    uint64_t counts[NM_WAIT_BUCKETS];
    uint64_t nanoseconds;
} NmWaits;

const NmWaits *nm_channel_waits(const NmChannel *channel);

#pragma GCC visibility pop
