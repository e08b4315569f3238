/* Entries, each of which stands for `ratio` consecutive tokens. An entry lies in the page of its last token, as halves:
 *
 *   page [the entries that can end in a page][size] */
#pragma once
#include "base.h"

INLINE int entries_per_page(const NmEntries *entries) { return divide_up(NM_PAGE, entries->ratio); }

/* Returns how many entries are complete, once the token at this position is there. */
INLINE int entries_through(int position, int ratio) { return (position + 1) / ratio; }

INLINE uint16_t *entry_at(const NmEntries *entries, const int32_t *pages, int entry) {
    const int last_token = (entry + 1) * entries->ratio - 1;
    const size_t place = (size_t)pages[last_token / NM_PAGE] * entries_per_page(entries);
    return entries->data + (place + last_token % NM_PAGE / entries->ratio) * entries->size;
}

/* Before this position, a token sees no more than `top` entries, and so all of them. */
INLINE int first_position_to_choose(int top, int ratio) { return (top + 1) * ratio - 1; }
