"""Describes a backend's pages and recurrent states by their parts, which the prefix cache on disk stores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from numoe.graph import operations as ops
from numoe.graph.parameters import Rule
from numoe.graph.rows import FLOAT_BYTES, stride_of
from numoe.plan import CacheItem

Spans = dict[str, list[slice]]  # For each part, this says where its bytes lie within one page or state.


@dataclass(frozen=True)
class HeldCache:
    """An array of one layer's pages or states, which are its items."""

    kind: CacheItem
    item_bytes: int
    spans: Spans
    read_bytes: Callable[[int, int], memoryview]  # It takes an offset and a size.
    write_bytes: Callable[[int, memoryview], None]

    @cached_property
    def part_sizes(self) -> dict[str, int]:
        return {name: sum(span.stop - span.start for span in spans) for name, spans in self.spans.items()}

    def read(self, index: int) -> dict[str, bytes]:
        item = self.read_bytes(index * self.item_bytes, self.item_bytes)
        return {name: b"".join(item[span] for span in spans) for name, spans in self.spans.items()}

    def write(self, index: int, parts: Mapping[str, bytes]) -> None:
        item = memoryview(bytearray(self.item_bytes))
        for name, spans in self.spans.items():
            rest = memoryview(parts[name])
            for span in spans:
                size = span.stop - span.start
                item[span] = rest[:size]
                rest = rest[size:]
        self.write_bytes(index * self.item_bytes, item)


def page_spans(name: str, first_head: int, heads: int, page_bytes: int, runs: int = 1) -> Spans:
    """The page has so many runs, and each run has all the heads, one after another."""
    size = page_bytes // runs // heads
    return {
        f"{name} {first_head + head}": [_span((run * heads + head) * size, size) for run in range(runs)]
        for head in range(heads)
    }


def whole_spans(name: str, item_bytes: int) -> Spans:
    return {name: [_span(0, item_bytes)]}


def state_spans(name: str, op: ops.Recur, ring_rows: int) -> Spans:
    """A part is a key head, with its value heads. native/csrc/ops/recurrent.c has the layout of a slot."""
    heads = op.recurrence.heads
    head_floats = heads.key_size * heads.value_size
    values_at = 2 * heads.key_heads * heads.key_size
    betas_at = heads.convolved_width + heads.value_heads * heads.alphas_per_head
    spans = {}
    for key_head in range(heads.key_heads):
        value_heads = range(key_head * heads.group, (key_head + 1) * heads.group)
        if heads.is_tiled:
            value_heads = range(key_head, heads.value_heads, heads.key_heads)
        # Each run is a first float and a number of floats.
        runs = [(head * head_floats, head_floats) for head in value_heads]
        input_runs = [(head * heads.key_size, heads.key_size) for head in (key_head, heads.key_heads + key_head)]
        for head in value_heads:
            input_runs.append((values_at + head * heads.value_size, heads.value_size))
            input_runs.append((heads.convolved_width + head * heads.alphas_per_head, heads.alphas_per_head))
            if heads.rule != Rule.MAMBA:
                input_runs.append((betas_at + head, 1))
        for row in range(ring_rows):
            row_at = heads.state_floats + row * stride_of(op.x.width)
            runs += [(row_at + first, count) for first, count in input_runs]
        part = f"{name} {op.recurrence.first_key_head + key_head}"
        spans[part] = [_span(FLOAT_BYTES * first, FLOAT_BYTES * count) for first, count in runs]
    return spans


def _span(start: int, size: int) -> slice:
    return slice(start, start + size)
