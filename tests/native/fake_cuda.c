/* As much of NVIDIA's driver as lists the cards. FAKE_CARDS has each one's compute capability and free GiB, like
 * "120:31,75:8", and FAKE_CUDA the driver's version, like 13000. A card with nothing free cannot be opened. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, MOST_CARDS = 8 };
enum { MEMORY_KHZ = 36, BUS_BITS = 37, MAJOR = 75, MINOR = 76 };

typedef struct {
    int number, capability, free;
} Card;

static Card cards[MOST_CARDS], *current;
static int count;

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    Card card = {0};
    for (char *text = strtok(strdup(getenv("FAKE_CARDS")), ","); text; text = strtok(NULL, ","), card.number++)
        if (sscanf(text, "%d:%d", &card.capability, &card.free) == 2 &&
            (!visible || strchr(visible, '0' + card.number)))
            cards[count++] = card;
    return count ? (int)flags : NO_DEVICE;
}

int cuGetErrorString(int error, const char **text) { return *text = error == NO_DEVICE ? "no card" : "no memory", 0; }
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("FAKE_CUDA")), 0; }
int cuDeviceGetCount(int *answer) { return *answer = count, 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int i) { return snprintf(name, size, "Card %d", cards[i].number), 0; }
int cuDevicePrimaryCtxRetain(Card **context, int i) { return *context = &cards[i], cards[i].free ? 0 : OUT_OF_MEMORY; }
int cuDevicePrimaryCtxRelease_v2(int device) { return device < 0; }
int cuCtxSetCurrent(Card *context) { return current = context, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = (size_t)current->free << 30, *total = 2 * *free, 0; }

int cuDeviceGetAttribute(int *value, int key, int i) {
    int values[MINOR + 1] = {[MEMORY_KHZ] = 14001000, [BUS_BITS] = 512};
    values[MAJOR] = cards[i].capability / 10, values[MINOR] = cards[i].capability % 10;
    return *value = values[key], 0;
}
