"""The KV cache's pages, and the prefix cache.

A full page never changes, so all sequences that start with the same tokens can share it. It is kept after the last
of those sequences has gone, until its memory is needed.
"""

import itertools

from numoe.limits import PAGE_TOKENS, pages_for
from numoe_orchestrator.engine.kv_cache.pool import Location, PagePool
from numoe_orchestrator.engine.kv_cache.windows import WindowPages
from numoe_orchestrator.engine.sequence import Sequence


class PagedCache:
    def __init__(self, page_count: int, windows: WindowPages | None = None) -> None:
        self.page_count = page_count
        self.windows = windows
        self._pool = PagePool(page_count)
        self._filled_by_draft: set[int] = set()  # The draft model has computed these pages too.

    @property
    def usage(self) -> float:
        """The fraction of the pages that sequences hold."""
        if not self.page_count:
            return 0
        return 1 - self._pool.available / self.page_count

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence its longest cached prefix, and pages for its other inputs.

        Returns False, and changes nothing, if there are too few pages.
        """
        prefix = self._usable_prefix(sequence)
        missing = pages_for(sequence.input_count) - len(prefix) - len(sequence.cache.pages)
        if not self._pool.can_give(prefix, missing):
            return False
        if self.windows:
            if not self.windows.can_admit(prefix, sequence.input_count):
                return False
            self.windows.admit(sequence.cache, prefix)

        shared_pages = self._pool.share(prefix)
        sequence.cache.pages += shared_pages
        sequence.cache.computed += len(prefix) * PAGE_TOKENS
        if sequence.cache.reused is None:
            sequence.cache.reused = sequence.cache.computed
        sequence.draft.computed = self._count_filled_by_draft(shared_pages) * PAGE_TOKENS
        return self.grow(sequence, sequence.input_count)

    def is_prefix_coming(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Returns whether any of the others is on its way to the first page that the sequence would have to compute."""
        keys = reusable_keys(sequence)
        index = len(self._cached_prefix(sequence))
        if index == len(keys):
            return False
        for other in others:
            if other.cache.computed // PAGE_TOKENS > index:
                continue
            other_keys = keys_of(other, other.input_count)
            if index < len(other_keys) and other_keys[index] == keys[index]:
                return True
        return False

    def grow(self, sequence: Sequence, token_count: int) -> bool:
        """Gives the sequence pages for so many tokens in all. Returns False, and gives none, if there are too few."""
        missing = pages_for(token_count) - len(sequence.cache.pages)
        if missing > self._pool.available:
            return False
        if self.windows:
            missing_in_window = self.windows.missing(sequence.cache, token_count)
            if missing_in_window > self.windows.pool.available:
                return False
            sequence.cache.window_pages += self.windows.pool.take(missing_in_window)
        new_pages = self._pool.take(missing)
        self._filled_by_draft.difference_update(new_pages)
        sequence.cache.pages += new_pages
        return True

    def room_of(self, sequence: Sequence) -> int:
        """Returns how many tokens the sequence has pages for."""
        cache = sequence.cache
        page_count = len(cache.pages)
        if self.windows:
            page_count = min(page_count, cache.first_window_page + len(cache.window_pages))
        return page_count * PAGE_TOKENS

    def commit(self, sequence: Sequence, old_computed: int, had_drafts: bool = False) -> None:
        """Adds to the prefix cache the pages that the sequence has filled since it had `old_computed` tokens."""
        first = old_computed // PAGE_TOKENS
        if first >= sequence.cache.computed // PAGE_TOKENS:
            return
        keys = keys_of(sequence, sequence.cache.computed)
        for index in range(first, len(keys)):
            self._pool.remember(keys[index], sequence.cache.pages[index])
        if self.windows:
            self.windows.commit(sequence.cache, keys, first)

    def take_restored(self, sequence: Sequence, page_count: int) -> None:
        """Notes that the next `page_count` pages of a newly admitted sequence have been filled from the disk."""
        old_computed = sequence.cache.computed
        sequence.cache.computed += page_count * PAGE_TOKENS
        is_first_admission = len(sequence.tokens) == sequence.prompt_length and sequence.cache.reused == old_computed
        if is_first_admission:
            sequence.cache.reused = sequence.cache.computed
        self.commit(sequence, old_computed)

    def locate_page(self, key: bytes) -> Location | None:
        return self._pool.locate(key)

    def locate_snapshot(self, key: bytes) -> Location | None:
        return None

    def release(self, sequence: Sequence) -> None:
        """The sequence's last page will be forgotten first, since a page is no use without those before it."""
        if sequence.cache.is_pinned:
            return
        pages = sequence.cache.pages
        self._filled_by_draft.update(pages[: sequence.draft.computed // PAGE_TOKENS])
        self._pool.release(reversed(pages))
        if self.windows:
            self.windows.replace(sequence.cache)
        sequence.cache.pages = []
        sequence.cache.computed = 0
        sequence.draft.computed = 0

    def _count_filled_by_draft(self, pages: list[int]) -> int:
        for index, page in enumerate(pages):
            if page not in self._filled_by_draft:
                return index
        return len(pages)

    def _usable_prefix(self, sequence: Sequence) -> list[bytes]:
        """Returns the keys of the longest cached prefix that the sequence can go on from."""
        keys = self._cached_prefix(sequence)
        while keys and not self._can_go_on_from(keys):
            keys.pop()
        return keys

    def _can_go_on_from(self, keys: list[bytes]) -> bool:
        return not self.windows or self.windows.has_last_window(keys, len(keys), self.windows.pool.__contains__)

    def _cached_prefix(self, sequence: Sequence) -> list[bytes]:
        return list(itertools.takewhile(self._pool.__contains__, reusable_keys(sequence)))


def keys_of(sequence: Sequence, token_count: int) -> list[bytes]:
    """Returns the keys of the full pages among the sequence's first tokens. Pinned pages have no keys."""
    if sequence.cache.is_pinned:
        return []
    return sequence.prefix_keys.up_to(sequence.tokens, token_count)


def reusable_keys(sequence: Sequence) -> list[bytes]:
    return keys_of(sequence, sequence.policy.reusable_count(sequence))
