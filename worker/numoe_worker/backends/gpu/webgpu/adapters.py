"""Chooses among WebGPU's adapters. A card has an adapter for each API that drives it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "Unknown": 2, "CPU": 3}  # The lowest is preferred.


def each_card_once(adapters: Iterable[Any]) -> list[Any]:
    """All the cards of one model take one API, since nothing tells two of them apart. The best cards come first."""
    by_model: dict[tuple[int, int], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for adapter in adapters:
        info = adapter.info
        by_model[info["vendor_id"], info["device_id"]][info["backend_type"]].append(adapter)
    chosen = [adapter for by_api in by_model.values() for adapter in max(by_api.values(), key=_merit)]
    return sorted(chosen, key=lambda adapter: _RANKS.get(adapter.info["adapter_type"], _RANKS["Unknown"]))


def _merit(adapters: list[Any]) -> tuple[int, bool]:
    """The shaders need no optional feature. Vulkan wins a tie, because the shaders were tested on it."""
    return len(adapters), adapters[0].info["backend_type"] == "Vulkan"
