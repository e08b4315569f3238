/* As much of NVIDIA's driver as lists the cards. FAKE_CARDS has each card's compute capability and free GiB, like
 * "120:31,75:8", and FAKE_CUDA has the driver's version, like 13000. A card with nothing free cannot be opened. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_CARDS = 8 };
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100 };
enum { MEMORY_KHZ = 36, BUS_BITS = 37, MAJOR = 75, MINOR = 76 };

typedef struct {
    int number;
    int capability;
    int free_gib;
} Card;

static Card cards[MOST_CARDS];
static int card_count;
static Card *current_card;

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    Card card = {0};
    for (char *text = strtok(strdup(getenv("FAKE_CARDS")), ","); text; text = strtok(NULL, ",")) {
        const int is_visible = !visible || strchr(visible, '0' + card.number);
        if (sscanf(text, "%d:%d", &card.capability, &card.free_gib) == 2 && is_visible) cards[card_count++] = card;
        card.number++;
    }
    if (!card_count) return NO_DEVICE;
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == NO_DEVICE ? "no card" : "no memory";
    return SUCCESS;
}

int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("FAKE_CUDA"));
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = card_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int number) {
    *device = number;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Card %d", cards[device].number);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(Card **context, int device) {
    *context = &cards[device];
    return cards[device].free_gib ? SUCCESS : OUT_OF_MEMORY;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return device < 0 ? INVALID_VALUE : SUCCESS; }

int cuCtxSetCurrent(Card *context) {
    current_card = context;
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = (size_t)current_card->free_gib << 30;
    *total_bytes = 2 * *free_bytes;
    return SUCCESS;
}

/* Each copy takes as long as it would at 100 GB/s within the card, and at 3 GB/s from the host. */
int cuMemAlloc_v2(uint64_t *memory, size_t size) {
    *memory = size;
    return SUCCESS;
}

int cuMemAllocHost_v2(void **memory, size_t size) { return (*memory = malloc(size)) ? SUCCESS : OUT_OF_MEMORY; }
int cuMemFree_v2(uint64_t memory) { return memory ? SUCCESS : INVALID_VALUE; }

int cuMemFreeHost(void *memory) {
    free(memory);
    return SUCCESS;
}

int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size) {
    return to == from ? INVALID_VALUE : usleep(2 * size / 100000);
}
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    return to && from ? usleep(size / 3000) : INVALID_VALUE;
}
int cuCtxSynchronize(void) { return SUCCESS; }

int cuDeviceGetAttribute(int *value, int key, int device) {
    switch (key) {
    case MEMORY_KHZ: *value = 14001000; break;
    case BUS_BITS: *value = 512; break;
    case MAJOR: *value = cards[device].capability / 10; break;
    case MINOR: *value = cards[device].capability % 10; break;
    default: *value = 0;
    }
    return SUCCESS;
}
