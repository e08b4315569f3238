/* Reads on Linux that do not wait. The kernel's AIO keeps that promise for files that were opened with O_DIRECT. */
#include "platform/platform.h"
#include <errno.h>
#include <linux/aio_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

struct Reader {
    aio_context_t context; /* This is 0 if the system has refused one. */
    bool is_done[MAX_READS];
    int64_t results[MAX_READS];
};

Reader *reader_new(void) {
    Reader *reader = calloc(1, sizeof *reader);
    if (reader) syscall(SYS_io_setup, MAX_READS, &reader->context);
    return reader;
}

void reader_free(Reader *reader) {
    if (reader && reader->context) syscall(SYS_io_destroy, reader->context);
    free(reader);
}

void reader_start(Reader *reader, int number, int file, int64_t offset, size_t bytes, uint8_t *out) {
    struct iocb request = {.aio_data = number,
                           .aio_lio_opcode = IOCB_CMD_PREAD,
                           .aio_fildes = file,
                           .aio_buf = (uintptr_t)out,
                           .aio_nbytes = bytes,
                           .aio_offset = offset};
    struct iocb *requests[] = {&request};
    reader->is_done[number] = !reader->context || syscall(SYS_io_submit, reader->context, 1, requests) != 1;
    if (!reader->is_done[number]) return;
    do reader->results[number] = pread(file, out, bytes, offset);
    while (reader->results[number] < 0 && errno == EINTR);
}

int64_t reader_wait(Reader *reader, int number) {
    while (!reader->is_done[number]) {
        struct io_event events[MAX_READS];
        const long count = syscall(SYS_io_getevents, reader->context, 1, MAX_READS, events, NULL);
        if (count < 0 && errno != EINTR) return -1;
        for (long i = 0; i < count; i++) {
            reader->is_done[events[i].data] = true;
            reader->results[events[i].data] = events[i].res;
        }
    }
    return reader->results[number];
}
