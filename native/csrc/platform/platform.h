/* All that the library needs from the operating system. Each system has one file that defines these functions, and also
 * nm_bind_memory. */
#pragma once
#include "base.h"
#include <stdatomic.h>

/* ---- Time ---- */

/* Reads a clock that never goes back. */
int64_t now_ns(void);

/* ---- Memory ---- */

/* Both return zeroed memory that is aligned to a page, or NULL. map_huge_pages is for memory that will all be used.
 * map_sparse reserves only addresses, and a page becomes memory when it is first touched. */
void *map_huge_pages(size_t bytes);
void *map_sparse(size_t bytes);
void unmap(void *memory, size_t bytes);

/* This is malloc, with an alignment to a cache line. */
void *allocate_aligned(size_t bytes);
void free_aligned(void *memory);

/* ---- Files ---- */

/* A file is what `native_file` gives in Python.
 *
 * Returns false if the file ends early or cannot be read. Several threads may read one file at once. */
bool read_file_at(int file, int64_t offset, size_t bytes, uint8_t *out);

/* Starts to read these bytes of a mapped file, unless they are in memory. It does not wait for them. */
void expect_to_read(const void *start, size_t bytes);

/* Reads several ranges of files at once, while the caller goes on. Where the system cannot, each read is done as it
 * starts. Offsets, sizes and addresses must be multiples of READ_ALIGNMENT. */
enum { READ_ALIGNMENT = 4096, MAX_READS = 192 };
typedef struct Reader Reader;

Reader *reader_new(void);
void reader_free(Reader *reader);

/* Starts read `number`, which is below MAX_READS. The file may end within the range. */
void reader_start(Reader *reader, int number, int file, int64_t offset, size_t bytes, uint8_t *out);

/* Waits for that read. Returns how many bytes it got, or a negative number if it failed. */
int64_t reader_wait(Reader *reader, int number);

/* ---- Threads ---- */

typedef uintptr_t Thread;

/* Returns false if the system refuses. */
bool thread_start(Thread *thread, void *(*function)(void *), void *argument);
void thread_join(Thread thread);
Thread thread_self(void);
void thread_yield(void);

/* A refusal leaves the thread unpinned, which is slower but still right. */
void thread_pin(Thread thread, int cpu);

/* Calls the function, unless it was called with this flag before. No caller returns before that one call has. The flag
 * starts as zero. */
typedef int OnceFlag;
void run_once(OnceFlag *flag, void (*function)(void));

/* Sleeps only if the word still holds `expected`, until it is woken, or for `timeout_ns` if that is positive. It may
 * also return early. A word in memory that several processes share needs a name other than 0, which no other word on
 * the machine has. Only one thread may sleep on such a word. */
void sleep_on_word(atomic_uint *word, uint64_t name, unsigned expected, int64_t timeout_ns);
void wake_sleepers_on_word(atomic_uint *word, uint64_t name);

/* ---- What only the system knows about the CPU ---- */

#if defined(__x86_64__)
/* Asks that this process may use AMX's tiles. Returns NULL if it may, or else the reason why it may not. */
const char *request_amx_permission(void);
#elif defined(__aarch64__)
bool has_neon_dot_product(void);
#endif
