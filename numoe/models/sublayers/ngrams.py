"""N-gram embeddings. They are looked up beside the token embeddings, and one block adds them to its streams."""

from dataclasses import dataclass
from pathlib import Path

from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import NGramHashes
from numoe.graph.rows import Rows
from numoe.graph.weights import MappedTable
from numoe.models.sublayers.base import RESIDUAL, CacheKind, Layer, Shapes, Sublayer
from numoe.models.sublayers.streams import Streams
from numoe.models.sublayers.vocabulary import Lookup

NGRAMS = "n-grams"
_MAX_ORDER = 8
_MAX_HEADS = 256


@dataclass(frozen=True)
class NGramLookup(Lookup):
    hashes: NGramHashes
    parts: tuple[tuple[str, int], ...]  # These are the table's matrices, each with its number of rows.
    head_size: int

    @property
    def width(self) -> int:
        return len(self.hashes.sizes) * self.head_size

    def global_shapes(self) -> Shapes:
        return {name: (rows, self.head_size) for name, rows in self.parts}

    def cache(self) -> CacheKind:
        return "states"

    def build(self, graph: GraphBuilder) -> Rows:
        return graph.look_up_ngrams(MappedTable(tuple(name for name, _ in self.parts)), self.hashes, cache=NGRAMS)

    def check(self, where: Path) -> None:
        hashes = self.hashes
        order = len(hashes.multipliers)
        heads = len(hashes.sizes)
        if not (2 <= order <= _MAX_ORDER and 1 <= heads <= _MAX_HEADS) or heads % (order - 1):
            raise InputError(f"{where}: {heads} heads cannot hash n-grams of up to {order} tokens.")
        if len(hashes.offsets) != heads or not all(0 <= multiplier < 1 << 64 for multiplier in hashes.multipliers):
            raise InputError(f"{where}: the n-grams' offsets or multipliers make no sense.")
        rows = sum(rows for _, rows in self.parts)
        spans = zip(hashes.offsets, hashes.sizes, strict=True)
        if not all(0 <= offset < offset + size <= rows for offset, size in spans):
            raise InputError(f"{where}: a head of the n-grams reaches beyond their table's {rows} rows.")


@dataclass(frozen=True)
class AddNGrams(Sublayer):
    """Each stream gains the n-grams' value as far as it matches their key, and a convolution of that over time."""

    streams: Streams
    width: int
    taps: int
    dilation: int

    def stage_shapes(self) -> Shapes:
        width = self.streams.width
        shapes: Shapes = {f"ple_norm_{of}.weight": (width,) for of in ("key", "query", "conv")}
        shapes["ple_key.weight"] = (width, self.width)
        shapes["ple_value.weight"] = (self.streams.hidden, self.width)
        shapes["ple_conv1d.weight"] = (width, self.taps)
        return shapes

    def cache(self) -> CacheKind:
        return "states"

    def takes(self) -> dict[str, int]:
        return {NGRAMS: self.width}

    def build(self, layer: Layer) -> None:
        graph = layer.graph
        residual = layer.values[RESIDUAL]
        keys, values = layer.project(layer.values.pop(NGRAMS), "ple_key", "ple_value")
        keys = self.streams.norm_each(layer, keys, "ple_norm_key")
        matched = graph.match_streams(self.streams.norm_each(layer, residual, "ple_norm_query"), keys, values)
        normed = self.streams.norm_each(layer, matched, "ple_norm_conv")
        taps = layer.tensors.filter("ple_conv1d", [range(normed.width)])
        graph.add(matched, graph.convolve(normed, taps, self.dilation, cache=layer.tensors.prefix + NGRAMS))
        graph.add(residual, matched)
