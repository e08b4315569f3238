"""Everything that one model's placement is decided from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from numoe.checkpoint.weight_types import CACHE_TYPES, F16
from numoe.graph.costs import GraphCosts, KvCache
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.limits import MAX_STEP_ROWS, PAGE_TOKENS, PANEL_COLUMNS, divide_up, pages_for
from numoe.models.model import LanguageModel
from numoe_orchestrator.config.deployment import Model, Placement
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.scratch import widest_gpu_row
from numoe_orchestrator.planner.usage import Usage
from numoe_orchestrator.planner.workers import WorkerSet

USEFUL_CONTEXT = 4096  # A default context shrinks to this before anything else gives way.
_MAX_PASSED_BYTES = 24 << 20  # A step's rows go to another host in one message.
_DEFAULT_SLOTS = 8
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

    def taken_on(self, worker: int) -> Usage:
        return self.taken[worker] if self.taken else Usage()

    def cache_page_bytes(self, cache: KvCache, on_gpu: bool = False) -> int:
        kinds = [CACHE_TYPES[self.settings.cache_type_k]]
        if cache.has_values:
            kinds.append(CACHE_TYPES[self.settings.cache_type_v])
        block_bytes = 0
        for kind in kinds:
            block_bytes += kind.bytes_for(PANEL_COLUMNS)
            if on_gpu and kind != F16:
                block_bytes += _GPU_SCALE_EXTRA_BYTES
        return PAGE_TOKENS * cache.kv_heads * divide_up(cache.key_size, PANEL_COLUMNS) * block_bytes

    def page_bytes(self, graphs: Iterable[GraphCosts], on_gpu: bool = False) -> int:
        """Returns what one page of the KV cache takes in these graphs together."""
        return sum(self.cache_page_bytes(cache, on_gpu) for costs in graphs for cache in costs.kv_caches)

    def state_bytes(self, graphs: Iterable[GraphCosts]) -> int:
        """Returns what all the slots of recurrent states take in these graphs together."""
        return self.slots * FLOAT_BYTES * sum(costs.state_floats for costs in graphs)
