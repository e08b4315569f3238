/* For CPUs on which the tests have no Python. Projects rows to Q, K and V with the same matrix, and attends.
 *
 *   attend_once ISA TYPE ROWS DEPTH COLUMN_BYTES WEIGHTS_FILE CODEBOOK_FILE < float rows > projected, attended
 *
 * ISA -1 takes the best instruction set, and every run names its instruction set on standard error. */
#include "numoe.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HEAD_SIZE = 64, THREADS = 2, CODEBOOK_BYTES = 2048 * 8 };
enum { ISA_WORD = 1, TYPE_WORD, ROWS_WORD, DEPTH_WORD, COLUMN_BYTES_WORD, WEIGHTS_WORD, CODEBOOK_WORD, WORDS };
enum { FAILED = 1, MISUSED = 2 };

static NmRows new_rows(const NmStep *step, int width) {
    return (NmRows){calloc((size_t)step->rows * width, sizeof(float)), &step->rows, width, width};
}

static int best_isa(void) {
    int isa = 0;
    while (nm_isa_obstacle(isa)) isa++;
    return isa;
}

static bool load_matrix(NmRuntime *runtime, char **words, NmMatrix *matrix) {
    *matrix = (NmMatrix){.type = atoi(words[TYPE_WORD]), .columns = HEAD_SIZE, .depth = atoi(words[DEPTH_WORD])};
    matrix->data = malloc(nm_matrix_bytes(matrix));

    int8_t codebook[CODEBOOK_BYTES];
    const int codebook_size = read(open(words[CODEBOOK_WORD], O_RDONLY), codebook, sizeof codebook);
    nm_set_codebook(matrix->type, codebook, codebook_size);

    const NmSource source = {.matrix = *matrix,
                             .type = matrix->type,
                             .file = open(words[WEIGHTS_WORD], O_RDONLY),
                             .stride = atoi(words[COLUMN_BYTES_WORD])};
    return nm_load(runtime, &source, 1) == NM_OK;
}

static NmStep *new_step(int rows) {
    NmStep *step = calloc(1, sizeof *step + sizeof(int32_t));
    step->number = 1;
    step->rows = rows;
    step->sequence_count = 1;
    step->sequences[0].rows = rows;
    return step;
}

static bool run_and_print(NmRuntime *runtime, NmKind kind, const void *arguments, NmRows out) {
    NmCounter counter = {0};
    const NmOp op = {kind, arguments, &counter};
    const NmProgram program = {&op, 1};
    if (nm_run(runtime, &program) != NM_OK) return false;
    return fwrite(out.data, sizeof(float) * out.width, *out.count, stdout) == (size_t)*out.count;
}

int main(int count, char **words) {
    if (count != WORDS) return MISUSED;
    int isa = atoi(words[ISA_WORD]);
    if (isa < 0) isa = best_isa();
    fprintf(stderr, "isa %d\n", isa);
    NmRuntime *runtime = nm_runtime_new(isa, THREADS, NULL, false);
    NmMatrix matrix;
    if (!runtime || !load_matrix(runtime, words, &matrix)) return FAILED;

    const int rows = atoi(words[ROWS_WORD]);
    if (rows > NM_PAGE) return MISUSED;
    const NmStep *step = new_step(rows);
    const NmRows in = new_rows(step, matrix.depth);
    if (fread(in.data, sizeof(float) * matrix.depth, rows, stdin) != (size_t)rows) return MISUSED;

    const NmRows queries = new_rows(step, HEAD_SIZE);
    const NmRows keys = new_rows(step, HEAD_SIZE);
    const NmRows values = new_rows(step, HEAD_SIZE);
    const NmProject project = {
        .in = in, .count = 3, .matrices = {matrix, matrix, matrix}, .outs = {queries, keys, values}, .heads = 1};
    if (!run_and_print(runtime, NM_PROJECT, &project, queries)) return FAILED;

    const float no_rotation[HEAD_SIZE / 2] = {0};
    NmRope rope = {
        .frequencies = no_rotation, .size = HEAD_SIZE, .magnitude = 1, .angles = new_rows(step, 2 * HEAD_SIZE).data};
    NmCache cache = {
        .heads = 1, .head_size = HEAD_SIZE, .value_size = HEAD_SIZE, .key_type = NM_F16, .value_type = NM_F16};
    cache.data = malloc(nm_cache_page_bytes(&cache));
    const NmAttend attend = {.step = step,
                             .queries = queries,
                             .keys = keys,
                             .values = values,
                             .out = new_rows(step, HEAD_SIZE),
                             .cache = cache,
                             .scale = 1.0f / HEAD_SIZE,
                             .rope = &rope};
    return run_and_print(runtime, NM_ATTEND, &attend, attend.out) ? 0 : FAILED;
}
