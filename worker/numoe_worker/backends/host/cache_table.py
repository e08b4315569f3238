"""What the workers of a host tell each other about the GPUs' caches of experts. It lies in shared memory.

For each block and expert, a GPU worker marks whether it has a copy, and one CPU worker counts the rows that were routed
there. A GPU worker changes its marks only at its first submission of a step, when none of its blocks is running.
"""

from collections.abc import Callable
from typing import Any

from numoe.graph.weights import ExpertWeights
from numoe.models.model import LanguageModel
from numoe.plan import EXPERTS, ModelPlan
from numoe_native import ffi


class CacheTable:
    def __init__(self, map_region: Callable[[int], Any], model: LanguageModel, plan: ModelPlan, worker: int) -> None:
        self.shape = (model.layers, model.experts)
        entries = model.layers * model.experts
        self.routed_rows = ffi.from_buffer("uint32_t[]", ffi.buffer(map_region(4 * entries), 4 * entries))
        self.marks = ffi.from_buffer("uint8_t[]", ffi.buffer(map_region(entries), entries))
        self._layer_of_tensor: dict[str, int] = {}
        self._counted_layers: set[int] = set()  # This worker counts the rows of these blocks.
        for layer in plan.cache_shards:
            self._layer_of_tensor |= dict.fromkeys(model.module_shapes(EXPERTS, layer), layer)
            if plan.shards_behind_cache(layer)[0].worker == worker:
                self._counted_layers.add(layer)

    def layer_of(self, experts: ExpertWeights) -> int | None:
        """Returns None if these experts are in no cache."""
        return self._layer_of_tensor.get(experts.names[0])

    def fields_for(self, experts: ExpertWeights) -> dict[str, Any]:
        """Returns the fields of a CPU worker's NmExperts."""
        layer = self.layer_of(experts)
        if layer is None:
            return {}
        first = layer * self.shape[1]
        routed_rows = self.routed_rows + first if layer in self._counted_layers else ffi.NULL
        return {"are_elsewhere": self.marks + first, "routed_rows": routed_rows}
