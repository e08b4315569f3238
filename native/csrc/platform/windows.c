/* The platform layer on Windows 10 and later. */
#define _WIN32_WINNT 0x0A00
#define WIN32_LEAN_AND_MEAN
#include "platform/platform.h"
#include <malloc.h>
#include <stdlib.h>
#include <windows.h>

enum { NS_PER_SECOND = 1000000000, NS_PER_MILLISECOND = 1000000 };
enum { GROUP_CPUS = 64 };
enum { STACK_BYTES = 8 << 20 };
enum { LONGEST_READ = 1 << 30 };

int64_t now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    const int64_t seconds = ticks.QuadPart / rate.QuadPart;
    return seconds * NS_PER_SECOND + ticks.QuadPart % rate.QuadPart * NS_PER_SECOND / rate.QuadPart;
}

void *map_sparse(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

/* Large pages need a right, which the Python side switches on if the user has it. */
void *map_huge_pages(size_t bytes) {
    const size_t page = GetLargePageMinimum();
    const DWORD kind = MEM_RESERVE | MEM_COMMIT | MEM_LARGE_PAGES;
    void *memory = page ? VirtualAlloc(NULL, (bytes + page - 1) / page * page, kind, PAGE_READWRITE) : NULL;
    return memory ? memory : map_sparse(bytes);
}

void unmap(void *memory, size_t bytes) {
    (void)bytes;
    VirtualFree(memory, 0, MEM_RELEASE);
}

void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, CACHE_LINE); }

void free_aligned(void *memory) { _aligned_free(memory); }

/* Windows takes a page from the node of its thread's ideal processor, which thread_pin sets. */
int nm_bind_memory(const int *nodes, int count) {
    (void)nodes;
    (void)count;
    return 0;
}

/* Returns how many bytes it got before the file's end, or -1. */
static int64_t read_up_to(int file, int64_t offset, size_t bytes, uint8_t *out) {
    size_t done = 0;
    while (done < bytes) {
        OVERLAPPED place = {.Offset = (DWORD)(offset + done), .OffsetHigh = (DWORD)((offset + done) >> 32)};
        const DWORD wanted = bytes - done < LONGEST_READ ? bytes - done : LONGEST_READ;
        DWORD received = 0;
        if (!ReadFile((HANDLE)(intptr_t)file, out + done, wanted, &received, &place))
            return GetLastError() == ERROR_HANDLE_EOF ? (int64_t)done : -1;
        done += received;
        if (received < wanted) break;
    }
    return done;
}

bool read_file_at(int file, int64_t offset, size_t bytes, uint8_t *out) {
    return read_up_to(file, offset, bytes, out) == (int64_t)bytes;
}

void expect_to_read(const void *start, size_t bytes) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)start, bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

/* Each read is done as it starts. */
struct Reader {
    int64_t results[MAX_READS];
};

Reader *reader_new(void) { return calloc(1, sizeof(Reader)); }

void reader_free(Reader *reader) { free(reader); }

void reader_start(Reader *reader, int number, int file, int64_t offset, size_t bytes, uint8_t *out) {
    reader->results[number] = read_up_to(file, offset, bytes, out);
}

int64_t reader_wait(Reader *reader, int number) { return reader->results[number]; }

typedef struct {
    void *(*function)(void *);
    void *argument;
} Start;

static DWORD WINAPI run_thread(void *memory) {
    const Start start = *(Start *)memory;
    free(memory);
    start.function(start.argument);
    return 0;
}

bool thread_start(Thread *thread, void *(*function)(void *), void *argument) {
    Start *start = malloc(sizeof *start);
    if (!start) return false;
    *start = (Start){function, argument};
    *thread = (Thread)CreateThread(NULL, STACK_BYTES, run_thread, start, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!*thread) free(start);
    return *thread;
}

void thread_join(Thread thread) {
    WaitForSingleObject((HANDLE)thread, INFINITE);
    CloseHandle((HANDLE)thread);
}

/* Only the calling thread can use the result. */
Thread thread_self(void) { return (Thread)GetCurrentThread(); }

void thread_yield(void) { SwitchToThread(); }

void thread_pin(Thread thread, int cpu) {
    const GROUP_AFFINITY affinity = {.Mask = 1ULL << cpu % GROUP_CPUS, .Group = cpu / GROUP_CPUS};
    PROCESSOR_NUMBER ideal = {.Group = affinity.Group, .Number = cpu % GROUP_CPUS};
    SetThreadGroupAffinity((HANDLE)thread, &affinity, NULL);
    SetThreadIdealProcessorEx((HANDLE)thread, &ideal, NULL);
}

void run_once(OnceFlag *flag, void (*function)(void)) {
    enum { UNTOUCHED, RUNNING, DONE };
    atomic_int *state = (atomic_int *)flag;
    if (atomic_load(state) == DONE) return;
    int expected = UNTOUCHED;
    if (atomic_compare_exchange_strong(state, &expected, RUNNING)) {
        function();
        atomic_store(state, DONE);
    }
    while (atomic_load(state) != DONE) SwitchToThread();
}

/* WaitOnAddress works only within a process, so a shared word has an event. That exists while a thread has it open. */
static HANDLE open_event(uint64_t name) {
    char text[] = "Local\\numoe-0123456789abcdef";
    for (char *digit = text + sizeof text - 2; *digit != '-'; digit--, name >>= 4)
        *digit = "0123456789abcdef"[name & 15];
    return CreateEventA(NULL, FALSE, FALSE, text);
}

void sleep_on_word(atomic_uint *word, uint64_t name, unsigned expected, int64_t timeout_ns) {
    const DWORD milliseconds = timeout_ns > 0 ? (DWORD)(timeout_ns / NS_PER_MILLISECOND + 1) : INFINITE;
    if (!name) {
        WaitOnAddress(word, &expected, sizeof expected, milliseconds);
        return;
    }
    const HANDLE event = open_event(name);
    if (!event) return;
    if (atomic_load(word) == expected) WaitForSingleObject(event, milliseconds);
    CloseHandle(event);
}

void wake_sleepers_on_word(atomic_uint *word, uint64_t name) {
    if (!name) {
        WakeByAddressAll(word);
        return;
    }
    const HANDLE event = open_event(name);
    if (!event) return;
    SetEvent(event);
    CloseHandle(event);
}

const char *request_amx_permission(void) {
    enum { TILE_DATA = 18 };
    typedef BOOL WINAPI Enable(DWORD64 features);
    void *found = (void *)GetProcAddress(GetModuleHandleA("kernel32"), "EnableProcessOptionalXStateFeatures");
    if (!found) return "AMX needs Windows 11, or Windows Server 2022";
    return ((Enable *)found)(1ULL << TILE_DATA) ? NULL : "Windows refused permission for AMX";
}
