"""Everything that one model's placement is decided from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from numoe.checkpoint.weight_types import CACHE_TYPES, F16
from numoe.graph.costs import GraphCosts, KvCache
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.limits import MAX_STEP_ROWS, MAX_STEPS, PAGE_TOKENS, PANEL_COLUMNS, SPAN_PAGES, divide_up, pages_for
from numoe.models.model import LanguageModel
from numoe_orchestrator.config.deployment import Model, Placement
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.scratch import widest_gpu_row
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import WorkerSet

USEFUL_CONTEXT = 4096  # A default context shrinks to this before anything else gives way.
_MAX_PASSED_BYTES = 24 << 20  # A step's rows go to another host in one message.
_DEFAULT_SLOTS = 8
_PAGES_PER_WINDOW_PAGE = 8  # The windows' pool gets one more page for so many pages of context.
_GPU_SCALE_EXTRA_BYTES = 2  # A GPU holds a quantised cache's scales as floats, and not as halves.


@dataclass(frozen=True)
class Problem:
    settings: Model
    placement: Placement
    profiled: ProfiledModel
    workers: WorkerSet
    is_draft: bool = False
    taken: tuple[Usage, ...] = ()  # This is what another model uses on each worker.
    max_pages: int | None = None
    frees_windows: bool = False  # Layers that have a window then have a smaller pool of pages.
    resident_fraction: float = 1.0  # `ModelPlan` explains this.

    @property
    def model(self) -> LanguageModel:
        return self.profiled.model

    @property
    def pages(self) -> int:
        """The number of pages that are wanted."""
        if self.settings.context:
            return pages_for(self.settings.context)
        return self.max_pages or pages_for(self.model.context_length)

    @property
    def slots(self) -> int:
        if not self.model.is_recurrent:
            return 0
        return self.settings.states or _DEFAULT_SLOTS

    @cached_property
    def step_rows(self) -> int:
        rows = min(self.settings.step_rows, self.pages * PAGE_TOKENS, self.max_bound_rows)
        if not self.workers.on_later_hosts:
            return rows
        row_bytes = FLOAT_BYTES * stride_of(self.model.residual_shape(0).width)
        return min(rows, _MAX_PASSED_BYTES // row_bytes)

    @cached_property
    def max_bound_rows(self) -> int:
        """The most rows that fit the widest array between a GPU's kernels into one binding."""
        limits = [gpu.largest_binding for gpu in self.workers.gpus.values() if gpu.largest_binding]
        if not limits:
            return MAX_STEP_ROWS
        return max(1, min(limits) // (FLOAT_BYTES * widest_gpu_row(self.profiled.all_costs)))

    @property
    def can_free_windows(self) -> bool:
        if self.is_draft or self.settings.swa_full or not self.model.longest_window:
            return False
        return self.window_pages(self.pages) < self.pages

    def window_pages(self, pages: int) -> int:
        """Returns the size of the windows' pool. It holds a few windows and a step, and grows with the context."""
        return self._least_window_pages + pages // _PAGES_PER_WINDOW_PAGE

    @property
    def _least_window_pages(self) -> int:
        sequences = (self.settings.states or _DEFAULT_SLOTS) // 2
        per_sequence = pages_for(self.model.longest_window + MAX_STEPS) + SPAN_PAGES + 1
        return sequences * per_sequence + pages_for(self.step_rows)

    def taken_on(self, worker: int) -> Usage:
        return self.taken[worker] if self.taken else Usage()

    def cache_page_bytes(self, cache: KvCache, on_gpu: bool = False) -> int:
        sizes = [(self.settings.cache_type_k, cache.key_size)]
        if cache.value_size:  # A GPU gives a value as much room as a key.
            sizes.append((self.settings.cache_type_v, cache.key_size if on_gpu else cache.value_size))
        token_bytes = 0
        for name, size in sizes:
            kind = CACHE_TYPES[name]
            extra_bytes = _GPU_SCALE_EXTRA_BYTES if on_gpu and kind != F16 else 0
            token_bytes += divide_up(size, PANEL_COLUMNS) * (kind.bytes_for(PANEL_COLUMNS) + extra_bytes)
        return PAGE_TOKENS * cache.kv_heads * token_bytes

    def page_bytes(self, graphs: Iterable[GraphCosts], on_gpu: bool = False) -> int:
        """Returns what one more page of context takes in these graphs together."""
        size = 0
        for costs in graphs:
            size += costs.entry_page_bytes
            for cache in costs.kv_caches:
                cache_bytes = self.cache_page_bytes(cache, on_gpu)
                if self.frees_windows and cache.window:
                    cache_bytes //= _PAGES_PER_WINDOW_PAGE
                size += cache_bytes
        return size

    def state_bytes(self, graphs: Iterable[GraphCosts], on_gpu: bool = False) -> int:
        """Returns what these graphs keep whatever the context's length: all the slots, and the windows' least pool."""
        size = 0
        for costs in graphs:
            size += self.slots * FLOAT_BYTES * (costs.state_floats + costs.history_floats)
            if self.frees_windows:
                windows = [cache for cache in costs.kv_caches if cache.window]
                size += self._least_window_pages * sum(self.cache_page_bytes(cache, on_gpu) for cache in windows)
        return size
