"""Numbered pages, with their users. A full page has a key, and is kept until its memory is needed."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class Location(NamedTuple):
    """While a key's location stays equal, the memory there has not been written to."""

    number: int  # This names a page or a slot.
    generation: int  # This counts how often the page or slot has been given to a sequence.


class PagePool:
    def __init__(self, page_count: int) -> None:
        self._users = [0] * page_count
        self._generations = [0] * page_count
        self._free = list(reversed(range(page_count)))  # Used pages come back on top, since they are resident already.
        self._idle: OrderedDict[int, None] = OrderedDict()  # These are kept but unused, the least recently used first.
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def can_give(self, keys: Iterable[bytes], new_pages: int) -> bool:
        """Says whether it can share the pages that have these keys, and then give so many more."""
        revived = sum(self._page_by_key[key] in self._idle for key in keys)
        return new_pages + revived <= self.available

    def share(self, keys: Iterable[bytes]) -> list[int]:
        pages = [self._page_by_key[key] for key in keys]
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)
        return pages

    def take(self, count: int) -> list[int]:
        return [self._take_one() for _ in range(count)]

    def release(self, pages: Iterable[int]) -> None:
        """The first of the pages will be forgotten first."""
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)

    def remember(self, key: bytes, page: int) -> None:
        twin = self._page_by_key.get(key)
        if twin is not None and twin in self._idle:
            # An idle page with the same contents would be forgotten sooner than this page, so it gives way.
            self._forget(twin)
            del self._idle[twin]
            self._free.append(twin)
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def locate(self, key: bytes) -> Location | None:
        page = self._page_by_key.get(key)
        return None if page is None else Location(page, self._generations[page])

    def _take_one(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
        self._forget(page)
        self._users[page] = 1
        self._generations[page] += 1
        return page

    def _forget(self, page: int) -> None:
        key = self._key_by_page.pop(page, None)
        if key is not None:
            del self._page_by_key[key]
