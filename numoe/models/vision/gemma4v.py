"""Gemma 4's encoder. Its blocks are like Gemma's own, and a row is the mean of its patches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import F32
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import GEGLU, Attention, Rope
from numoe.graph.rows import Rows
from numoe.graph.weights import ExpertWeights
from numoe.models.families.family import columns_in
from numoe.models.sublayers.base import Shapes
from numoe.models.vision.encoder import (
    CACHE,
    COLOURS,
    COLUMN_AXIS,
    PATCH_KERNEL,
    POSITIONS,
    ROW_AXIS,
    Encoder,
    Layout,
    Size,
    Sizes,
)

_ROPE_BASE = 100.0
_USUAL_ROWS = 280
_STANDARDISERS = ("v.std_bias", "v.std_scale")
_FOLDER_KERNEL = "v.patch_embd_by_pixel.weight"  # A folder has the colours of each pixel side by side.
_BLOCK_NAMES = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj.linear": "attn_out",
    **{f"self_attn.{name}_proj.linear": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj.linear": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_NAMES = {
    "vision_tower.patch_embedder.input_proj": _FOLDER_KERNEL.removesuffix(".weight"),
    "vision_tower.patch_embedder.position_embedding_table": POSITIONS,
    "vision_tower.std_bias": "v.std_bias",
    "vision_tower.std_scale": "v.std_scale",
    "embed_vision.embedding_projection": "mm.input_projection",
    **{f"vision_tower.encoder.layers.{{}}.{own}": f"v.blk.{{}}.{name}" for own, name in _BLOCK_NAMES.items()},
}


class Gemma4Vision(Encoder):
    name = "gemma4v"
    model_types = ("gemma4",)
    architectures = ("gemma4",)
    folder_names = _NAMES
    row_token = "<|image|>"

    @classmethod
    def from_config(cls, config: Settings, processor: Settings) -> Sizes:
        vision = config.section("vision_config")
        return Sizes(
            hidden=vision.get("hidden_size", int),
            blocks=vision.get("num_hidden_layers", int),
            heads=vision.get("num_attention_heads", int),
            patch=vision.get("patch_size", int, 16),
            merge=vision.get("pooling_kernel_size", int, 3),
            epsilon=vision.get("rms_norm_eps", float, 1e-6),
            most_rows=processor.get("max_soft_tokens", int, _USUAL_ROWS),
            sees_ahead=config.section("text_config").optional("use_bidirectional_attention", str) == "vision",
        )

    @classmethod
    def from_metadata(cls, keys: Settings, usual: Sizes) -> Sizes:
        return replace(usual, merge=keys.get("projector.scale_factor", int, 3), most_rows=_USUAL_ROWS, sees_ahead=True)

    @classmethod
    def arrange(cls, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        super().arrange(sizes, tensors)
        kernel = tensors.get(_FOLDER_KERNEL)
        if kernel is None or kernel.shape != (sizes.hidden, COLOURS * sizes.patch**2):
            return

        def make(index: int, columns: range) -> Any:
            by_pixel = float_columns(kernel, 0, columns).reshape(len(columns), -1, COLOURS)
            return by_pixel.transpose(0, 2, 1).reshape(len(columns), -1)

        tensors[PATCH_KERNEL] = recipes.made(kernel.shape, F32, make, tensors.pop(_FOLDER_KERNEL))

    def shapes(self) -> Shapes:
        hidden = self.sizes.hidden
        places = max(columns_in(self.checkpoint.tensors, "v.position_embd"), self._longest_grid_side)
        shapes: Shapes = {
            PATCH_KERNEL: (hidden, self.patch_values),
            POSITIONS: (2, places, hidden),  # There is a table for the columns, and a table for the rows.
            "mm.input_projection.weight": (self.out_width, hidden),
        }
        if _STANDARDISERS[0] in self.checkpoint.tensors:
            shapes |= dict.fromkeys(_STANDARDISERS, (hidden,))
        for block in range(self.sizes.blocks):
            width = columns_in(self.checkpoint.tensors, f"v.blk.{block}.ffn_up")
            own: Shapes = {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
            own |= dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (hidden,))
            own |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (hidden, hidden))
            own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
            shapes |= {f"v.blk.{block}.{name}.weight": shape for name, shape in own.items()}
        return shapes

    @property
    def joined_width(self) -> int:
        return self.sizes.hidden

    def layout(self, image: Size) -> Layout:
        side = self.row_side
        growth = math.sqrt(self.most_rows * side**2 / math.prod(image))
        columns, rows = (min(max(1, math.floor(length * growth / side)), self.most_rows) for length in image)
        text = f"<|image>{self.row_token * (columns * rows)}<image|>"
        return Layout((Size(columns * side, rows * side),), "bicubic", text)

    @property
    def mean_and_deviation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Values run from -1 to 1, whatever the files say."""
        return (0.5,) * COLOURS, (0.5,) * COLOURS

    def read_tables(self) -> dict[str, Any]:
        tensors = self.checkpoint.tensors
        used = range(self._longest_grid_side)
        tables = {name: float_columns(tensors[name], 0, range(1)) for name in _STANDARDISERS if name in tensors}
        return tables | {axis: float_columns(tensors[POSITIONS], index, used) for index, axis in enumerate("xy")}

    def positions(self, tables: Mapping[str, Any], grid: Size) -> Any:
        rows, columns = self.order(grid)
        return tables["x"][columns] + tables["y"][rows]

    def joined(self, tables: Mapping[str, Any], states: Any) -> Any:
        hidden = self.sizes.hidden
        pooled = states.reshape(-1, self.sizes.merge**2, hidden).mean(axis=1) * math.sqrt(hidden)
        return (pooled - tables.get("v.std_bias", 0)) * tables.get("v.std_scale", 1)

    def build_block(self, graph: GraphBuilder, x: Rows, block: int) -> None:
        stem = f"v.blk.{block}."
        normed = self._norm(graph, x, f"{stem}ln1")
        queries, keys, values = graph.project(normed, *(self._matrix(f"{stem}attn_{name}") for name in "qkv"))
        queries = self._rotated(graph, self._norm(graph, queries, f"{stem}attn_q_norm"))
        keys = self._rotated(graph, self._norm(graph, keys, f"{stem}attn_k_norm"))
        values = graph.norm_groups(values, self.head_size, self.sizes.epsilon)
        mixed = graph.attend(queries, keys, values, Attention(self.head_size, Rope(), 1.0, sees_ahead=True), CACHE)
        graph.add(x, self._norm(graph, self._project(graph, mixed, f"{stem}attn_out"), f"{stem}attn_post_norm"))

        names = tuple(f"{stem}ffn_{name}.weight" for name in GEGLU.projections)
        weights = ExpertWeights(names, (range(columns_in(self.checkpoint.tensors, f"{stem}ffn_up")),))
        result = graph.experts(self._norm(graph, x, f"{stem}ln2"), None, weights, GEGLU, label="dense")
        graph.add(x, self._norm(graph, result, f"{stem}ffn_post_norm"))

    def build_projector(self, graph: GraphBuilder, joined: Rows, deepstack_block: int | None) -> Rows:
        normed = graph.norm_groups(joined, self.sizes.hidden, self.sizes.epsilon)
        return self._project(graph, normed, "mm.input_projection")

    def _rotated(self, graph: GraphBuilder, x: Rows) -> Rows:
        """Each half of a head has a rope of its own."""
        frequencies = self._axis_frequencies(_ROPE_BASE)
        pairs = len(frequencies)
        graph.rotate(x, self.head_size, Rope(frequencies, axes=(COLUMN_AXIS,) * pairs))
        return graph.rotate(x, self.head_size, Rope(frequencies, axes=(ROW_AXIS,) * pairs), rope_at=2 * pairs)

    @property
    def _longest_grid_side(self) -> int:
        return self.most_rows * self.sizes.merge


ENCODER = Gemma4Vision
