"""The bytes that a block keeps of sequences: pages of KV cache, or recurrent states."""

from numoe.checkpoint.weight_types import CACHE_TYPES, F16
from numoe.plan import PAGE_TOKENS, PANEL_COLUMNS, RING_ROWS
from numoe_orchestrator.planner.problem import Problem

_FLOAT = 4


def page_bytes(problem: Problem, layer: int, groups: int | None = None, on_gpu: bool = False) -> int:
    """For so many of its head groups, or all. A GPU's scales are floats, and not halves."""
    c, model = problem.config, problem.model
    if layer in c.recurrent or layer == c.layers:
        return 0
    kinds = [CACHE_TYPES[name] for name in (model.cache_type_k, model.cache_type_v)][: 1 if c.latent else 2]
    block = sum(kind.bytes_for(PANEL_COLUMNS) + 2 * (on_gpu and kind != F16) for kind in kinds)
    heads = 1 if c.latent else groups or c.kv_heads
    return heads * PAGE_TOKENS * -(-c.cached_size // PANEL_COLUMNS) * block


def slot_bytes(problem: Problem, layer: int, groups: int | None = None) -> int:
    c, delta = problem.config, problem.config.delta
    if not delta or layer not in c.recurrent:
        return 0
    groups = groups or delta.key_heads
    ring = -(-c.recurrent_width * groups // delta.key_heads // PANEL_COLUMNS) * PANEL_COLUMNS * RING_ROWS
    return _FLOAT * (delta.value_heads * groups // delta.key_heads * delta.head_size**2 + ring)
