"""The pages of the layers that have a sliding window.

A sequence holds them only from its window's start to a little beyond its next step, so a small pool serves long texts.
Pages that it gives back stay in the prefix cache like any others. A cached prefix is of use only while the pages of its
last window are there.
"""

from collections.abc import Callable

from numoe.limits import MAX_STEPS, PAGE_TOKENS, first_page_in_window, pages_for
from numoe.plan import ModelPlan
from numoe_orchestrator.engine.kv_cache.pool import PagePool
from numoe_orchestrator.engine.sequence import CacheState


class WindowPages:
    def __init__(self, model: ModelPlan) -> None:
        self.pool = PagePool(model.window_pages)
        self._window = model.window
        self._reach = model.step_rows + MAX_STEPS  # No batch takes a sequence further than this.

    def last_window(self, page_count: int) -> range:
        """Returns the pages that are read again after a prefix of so many pages."""
        return range(first_page_in_window(page_count * PAGE_TOKENS, self._window), page_count)

    def has_last_window(self, keys: list[bytes], page_count: int, has: Callable[[bytes], bool]) -> bool:
        return all(has(keys[index]) for index in reversed(self.last_window(page_count)))

    def can_admit(self, prefix: list[bytes], token_count: int) -> bool:
        """`prefix` has the keys of the pages that a sequence of so many tokens would reuse."""
        missing = self._end_for(len(prefix) * PAGE_TOKENS, token_count) - len(prefix)
        return self.pool.can_give(prefix[self.last_window(len(prefix)).start :], missing)

    def admit(self, cache: CacheState, prefix: list[bytes]) -> None:
        cache.first_window_page = self.last_window(len(prefix)).start
        cache.window_pages = self.pool.share(prefix[cache.first_window_page :])

    def missing(self, cache: CacheState, token_count: int) -> int:
        """Returns how many more pages a sequence needs on its way to so many tokens."""
        return self._end_for(cache.computed, token_count) - cache.first_window_page - len(cache.window_pages)

    def commit(self, cache: CacheState, keys: list[bytes], first_filled: int) -> None:
        """Gives the pages from `first_filled` on their keys, and frees those that the window has left."""
        for index in range(max(first_filled, cache.first_window_page), len(keys)):
            self.pool.remember(keys[index], cache.window_pages[index - cache.first_window_page])
        left_behind = first_page_in_window(cache.computed, self._window) - cache.first_window_page
        self.pool.release(cache.window_pages[:left_behind])
        cache.window_pages = cache.window_pages[left_behind:]
        cache.first_window_page += left_behind

    def replace(self, cache: CacheState, first: int = 0, pages: list[int] | None = None) -> None:
        """Frees a sequence's pages. It may get others, which the caller has taken from the pool."""
        self.pool.release(reversed(cache.window_pages))
        cache.first_window_page = first
        cache.window_pages = pages or []

    def _end_for(self, computed: int, token_count: int) -> int:
        return pages_for(min(token_count, computed + self._reach))
