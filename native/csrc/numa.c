#include "base.h"
#include <errno.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_NODES = 1024, WORD_BITS = 64 };

int nm_bind_memory(const int *nodes, int count) {
    uint64_t mask[MAX_NODES / WORD_BITS] = {0};
    for (const int *node = nodes; node < nodes + count; node++) {
        if (*node < 0 || *node >= MAX_NODES) return EINVAL;
        mask[*node / WORD_BITS] |= 1ULL << *node % WORD_BITS;
    }
    /* The kernel reads one bit fewer than it is told. */
    return syscall(SYS_set_mempolicy, MPOL_BIND, mask, MAX_NODES + 1) ? errno : 0;
}
