"""The KV cache's pages, and the prefix cache.

A full page never changes, so all sequences that start with the same tokens can share it. It is kept after the last
of them has gone, until its room is needed. Its key is a hash of its tokens and of the key before. The first
page has its sequence's cache scope in place of that key, so that no client finds what another has sent.
"""

import hashlib
from array import array
from collections import OrderedDict

from numoe.plan import PAGE_TOKENS, pages_for
from numoe_orchestrator.engine.sequence import Sequence


class Pages:
    def __init__(self, count: int) -> None:
        self._count, self._users = count, [0] * count
        self._free = list(reversed(range(count)))  # Used pages come back on top: they are memory already.
        self._idle: OrderedDict[int, None] = OrderedDict()  # kept, but in no use; the least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._drafted: set[int] = set()  # The draft model has filled these too.

    @property
    def usage(self) -> float:
        return 1 - self._room / self._count if self._count else 0

    @property
    def _room(self) -> int:
        return len(self._free) + len(self._idle)

    def admit(self, sequence: Sequence) -> bool:
        """Gives it the longest prefix that is kept, and room for the rest of its inputs. Or else nothing."""
        found = self._usable_prefix(sequence)
        missing = pages_for(sequence.inputs) - len(found) - len(sequence.pages)
        if missing + sum(page in self._idle for page in found) > self._room:
            return False
        for page in found:
            self._users[page] += 1
            self._idle.pop(page, None)
        drafted = next((index for index, page in enumerate(found) if page not in self._drafted), len(found))
        sequence.pages += found
        sequence.cached += len(found) * PAGE_TOKENS
        sequence.drafted = drafted * PAGE_TOKENS
        return self.grow(sequence, sequence.inputs)

    def is_about_to_keep(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Whether one of the others is on its way to the first page that this one would have to compute."""
        keys, index = reusable_keys(sequence), len(self._prefix_of(sequence))
        coming = (keys_of(other, other.inputs) for other in others if other.cached // PAGE_TOKENS <= index)
        return index < len(keys) and any(theirs[index : index + 1] == [keys[index]] for theirs in coming)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self._room:
            return False
        sequence.pages += [self._take() for _ in range(missing)]
        return True

    def keep(self, sequence: Sequence, since: int) -> None:
        """Notes the pages that it has filled since it had so many tokens cached."""
        if since // PAGE_TOKENS < sequence.cached // PAGE_TOKENS:
            keys = keys_of(sequence, sequence.cached)
            for index in range(since // PAGE_TOKENS, len(keys)):
                if (
                    twin := self._by_key.get(keys[index], -1)
                ) in self._idle:  # It would be forgotten sooner than this one.
                    del self._by_key[self._key_of.pop(twin)], self._idle[twin]
                    self._free.append(twin)
                if self._by_key.setdefault(keys[index], page := sequence.pages[index]) == page:
                    self._key_of[page] = keys[index]

    def release(self, sequence: Sequence) -> None:
        """Its last page is the first to be forgotten, since no page is any use without those before it."""
        if sequence.keeps_pages:
            return
        self._drafted.update(sequence.pages[: sequence.drafted // PAGE_TOKENS])
        for page in reversed(sequence.pages):
            self._users[page] -= 1
            if not self._users[page] and page in self._key_of:
                self._idle[page] = None
            elif not self._users[page]:
                self._free.append(page)
        sequence.pages, sequence.cached, sequence.drafted = [], 0, 0

    def _take(self) -> int:
        page = self._free.pop() if self._free else self._idle.popitem(last=False)[0]
        if page in self._key_of:
            del self._by_key[self._key_of.pop(page)]
        self._drafted.discard(page)
        self._users[page] = 1
        return page

    def _usable_prefix(self, sequence: Sequence) -> list[int]:
        return self._prefix_of(sequence)

    def _prefix_of(self, sequence: Sequence) -> list[int]:
        pages = []
        for key in reusable_keys(sequence):
            if key not in self._by_key:
                break
            pages.append(self._by_key[key])
        return pages


def reusable_keys(sequence: Sequence) -> list[bytes]:
    """A row that needs logits must run."""
    return keys_of(sequence, sequence.inputs - 1 if sequence.sampling else len(sequence.logprobs))


def keys_of(sequence: Sequence, tokens: int) -> list[bytes]:
    keys, count = sequence.keys, 0 if sequence.keeps_pages else tokens // PAGE_TOKENS
    for index in range(len(keys), count):
        page = array("i", sequence.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
        keys.append(
            hashlib.blake2b((keys[-1] if keys else sequence.cache_scope) + page.tobytes(), digest_size=20).digest()
        )
    return keys[:count]
