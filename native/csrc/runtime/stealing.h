/* How threads divide a phase's pieces. The real pool and the imagined one both follow these rules.
 *
 * Each thread owns a range of pieces, and works forwards through it, so that it reads one long stream. Then it steals
 * from the far end of a few other threads' ranges: first those of its group, and then one in each of a few other
 * groups. A group is a few threads with consecutive numbers that share a last-level cache. */
#pragma once
#include "runtime/phase.h"

enum { MAX_GROUP_THREADS = 8, FAR_VICTIMS = 4 };
enum { MAX_VICTIMS = MAX_GROUP_THREADS + FAR_VICTIMS };

/* With fewer pieces than threads, the owners are spread over all groups, and thread 0 is one of them. */
INLINE Range owned_range(int pieces, int threads, int thread) {
    const int64_t before = (int64_t)pieces * thread + threads - 1;
    return (Range){before / threads, (before + pieces) / threads};
}

/* Returns what a thread takes from the pieces that are left. Claims shrink as the work runs out. */
INLINE Range claim_from(Range left, bool is_owner) {
    const int count = larger(1, (left.end - left.begin) / 2);
    return is_owner ? (Range){left.begin, left.begin + count} : (Range){left.end - count, left.end};
}

INLINE Range without_claim(Range left, Range claim) {
    return claim.begin == left.begin ? (Range){claim.end, left.end} : (Range){left.begin, claim.begin};
}

/* Writes the threads whose ranges a thread works on, itself first, and returns how many they are. */
INLINE int list_victims(int thread, Range group, int threads, int victims[MAX_VICTIMS]) {
    int count = 0;
    for (int other = thread; other < smaller(group.end, threads); other++) victims[count++] = other;
    for (int other = group.begin; other < thread; other++) victims[count++] = other;
    const int group_threads = count;
    for (int far = 0; far < FAR_VICTIMS && group_threads << far < threads; far++)
        victims[count++] = (thread + (group_threads << far)) % threads;
    return count;
}
