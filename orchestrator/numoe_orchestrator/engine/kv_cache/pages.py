"""The KV cache's pages, and the prefix cache.

A full page never changes, so all sequences that start with the same tokens can share it. It is kept after the last
of those sequences has gone, until its memory is needed.
"""

from collections import OrderedDict
from typing import NamedTuple

from numoe.limits import PAGE_TOKENS, pages_for
from numoe_orchestrator.engine.sequence import Sequence


class Location(NamedTuple):
    """While a key's location stays equal, the memory there has not been written to."""

    number: int  # This names a page or a slot.
    takings: int  # It has been given to a sequence so many times.


class PagedCache:
    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self._users = [0] * page_count
        self._takings = [0] * page_count
        self._free = list(reversed(range(page_count)))  # Used pages come back on top, since they are resident already.
        self._idle: OrderedDict[int, None] = OrderedDict()  # These are kept but unused, the least recently used first.
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._filled_by_draft: set[int] = set()  # The draft model has computed these pages too.

    @property
    def usage(self) -> float:
        """The fraction of the pages that sequences hold."""
        if not self.page_count:
            return 0
        return 1 - self._available / self.page_count

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence its longest cached prefix, and pages for its other inputs.

        Returns False, and changes nothing, if there are too few pages.
        """
        prefix = self._usable_prefix(sequence)
        missing = pages_for(sequence.input_count) - len(prefix) - len(sequence.cache.pages)
        revived = sum(page in self._idle for page in prefix)
        if missing + revived > self._available:
            return False

        for page in prefix:
            self._users[page] += 1
            self._idle.pop(page, None)
        sequence.cache.pages += prefix
        sequence.cache.computed += len(prefix) * PAGE_TOKENS
        if sequence.cache.reused is None:
            sequence.cache.reused = sequence.cache.computed
        sequence.draft.computed = self._count_filled_by_draft(prefix) * PAGE_TOKENS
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
        if missing > self._available:
            return False
        for _ in range(missing):
            sequence.cache.pages.append(self._take_page())
        return True

    def commit(self, sequence: Sequence, old_computed: int, had_drafts: bool = False) -> None:
        """Adds to the prefix cache the pages that the sequence has filled since it had `old_computed` tokens."""
        first = old_computed // PAGE_TOKENS
        if first >= sequence.cache.computed // PAGE_TOKENS:
            return
        keys = keys_of(sequence, sequence.cache.computed)
        for index in range(first, len(keys)):
            self._remember(keys[index], sequence.cache.pages[index])

    def take_restored(self, sequence: Sequence, page_count: int) -> None:
        """The next so many pages of a newly admitted sequence have been filled from the disk."""
        old_computed = sequence.cache.computed
        sequence.cache.computed += page_count * PAGE_TOKENS
        is_first_admission = len(sequence.tokens) == sequence.prompt_length and sequence.cache.reused == old_computed
        if is_first_admission:
            sequence.cache.reused = sequence.cache.computed
        self.commit(sequence, old_computed)

    def locate_page(self, key: bytes) -> Location | None:
        page = self._page_by_key.get(key)
        return None if page is None else Location(page, self._takings[page])

    def locate_snapshot(self, key: bytes) -> Location | None:
        return None

    def release(self, sequence: Sequence) -> None:
        """The sequence's last page will be forgotten first, since a page is no use without those before it."""
        if sequence.cache.is_pinned:
            return
        pages = sequence.cache.pages
        self._filled_by_draft.update(pages[: sequence.draft.computed // PAGE_TOKENS])
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)
        sequence.cache.pages = []
        sequence.cache.computed = 0
        sequence.draft.computed = 0

    @property
    def _available(self) -> int:
        return len(self._free) + len(self._idle)

    def _take_page(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
        self._forget(page)
        self._filled_by_draft.discard(page)
        self._users[page] = 1
        self._takings[page] += 1
        return page

    def _remember(self, key: bytes, page: int) -> None:
        twin = self._page_by_key.get(key)
        if twin is not None and twin in self._idle:
            # An idle page with the same contents would be forgotten sooner than this page, so it gives way.
            self._forget(twin)
            del self._idle[twin]
            self._free.append(twin)
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def _forget(self, page: int) -> None:
        key = self._key_by_page.pop(page, None)
        if key is not None:
            del self._page_by_key[key]

    def _count_filled_by_draft(self, pages: list[int]) -> int:
        for index, page in enumerate(pages):
            if page not in self._filled_by_draft:
                return index
        return len(pages)

    def _usable_prefix(self, sequence: Sequence) -> list[int]:
        """Returns the pages of the cached prefix that the sequence can go on from. Without states, that is all."""
        return self._cached_prefix(sequence)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        pages = []
        for key in reusable_keys(sequence):
            if key not in self._page_by_key:
                break
            pages.append(self._page_by_key[key])
        return pages


def keys_of(sequence: Sequence, token_count: int) -> list[bytes]:
    """Returns the keys of the full pages among the sequence's first tokens. Pinned pages have no keys."""
    if sequence.cache.is_pinned:
        return []
    return sequence.prefix_keys.up_to(sequence.tokens, token_count)


def reusable_keys(sequence: Sequence) -> list[bytes]:
    return keys_of(sequence, sequence.policy.reusable_count(sequence))
