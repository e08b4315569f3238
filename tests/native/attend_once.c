/* For CPUs on which the tests have no Python: projects rows to Q, K and V with the same matrix, and attends.
 *
 *   attend_once ISA TYPE ROWS DEPTH COLUMN_BYTES WEIGHTS_FILE CODEBOOK_FILE < float rows > projected, attended
 *
 * ISA -1 takes the best one, and every run names its instruction set on standard error. */
#include "../../native/csrc/numoe.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HEAD = 64 };

static NmRows new_rows(const NmStep *step, int width) {
    return (NmRows){calloc((size_t)step->rows * width, sizeof(float)), &step->rows, width, width};
}

static int run(NmRuntime *runtime, NmKind kind, const void *arguments, NmRows out) {
    NmCounter counter = {0};
    if (nm_run(runtime, &(NmProgram){&(NmOp){kind, arguments, &counter}, 1}) != NM_OK) return 0;
    return fwrite(out.data, sizeof(float) * out.width, *out.count, stdout) == (size_t)*out.count;
}

int main(int count, char **words) {
    if (count != 8) return 2;
    int isa = atoi(words[1]), rows = atoi(words[3]), depth = atoi(words[4]);
    if (isa < 0)
        for (isa = 0; nm_isa_obstacle(isa); isa++) continue;
    fprintf(stderr, "isa %d\n", isa);
    NmRuntime *runtime = nm_runtime_new(isa, 2, NULL, false);

    NmMatrix matrix = {NULL, atoi(words[2]), HEAD, depth, 0};
    int8_t codebook[2048 * 8];
    nm_set_codebook(matrix.type, codebook, read(open(words[7], O_RDONLY), codebook, sizeof codebook));
    matrix.data = malloc(nm_matrix_bytes(&matrix));
    if (!runtime ||
        nm_load(runtime, &(NmSource){matrix, matrix.type, open(words[6], O_RDONLY), 0, atoi(words[5]), NULL}, 1))
        return 1;

    NmStep *step = calloc(1, sizeof *step + sizeof(int32_t));
    step->number = 1, step->rows = rows, step->sequence_count = 1, step->sequences[0].rows = rows;
    NmRows in = new_rows(step, depth), q = new_rows(step, HEAD), k = new_rows(step, HEAD), v = new_rows(step, HEAD);
    if (rows > NM_PAGE || fread(in.data, sizeof(float) * depth, rows, stdin) != (size_t)rows) return 2;

    NmRope still = {(float[HEAD / 2]){0}, HEAD, false, 1, new_rows(step, 2 * HEAD).data, 0};
    NmCache cache = {NULL, 1, HEAD, NM_F16, NM_F16, false};
    cache.data = malloc(nm_cache_page_bytes(&cache));
    NmAttend attend = {step, q, k, v, new_rows(step, HEAD), cache, 1.0f / HEAD, .rope = &still};
    return !(run(runtime, NM_PROJECT, &(NmProject){in, 3, {matrix, matrix, matrix}, {q, k, v}, .heads = 1}, q) &&
             run(runtime, NM_ATTEND, &attend, attend.out));
}
