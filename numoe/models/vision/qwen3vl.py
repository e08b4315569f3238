"""The encoder of Qwen3-VL and Qwen3.5. A picture is a whole image, of any size."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numoe.checkpoint import recipes
from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.gguf_file import Array
from numoe.checkpoint.settings import Settings, whole_numbers
from numoe.checkpoint.tensor import Tensor
from numoe.checkpoint.weight_types import F32
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Rope
from numoe.graph.rows import Rows
from numoe.models.families.family import columns_in
from numoe.models.sublayers.base import Shapes
from numoe.models.vision.encoder import (
    COLOURS,
    COLUMN_AXIS,
    PATCH_KERNEL,
    POSITIONS,
    ROW_AXIS,
    Encoder,
    Layout,
    Size,
    Sizes,
    as_columns,
)

_FRAMES = 2  # The patch kernel takes two frames of a video, and an image is both.
_ROPE_BASE = 10000.0
_USUAL_LEAST_ROWS = 64
_USUAL_MOST_ROWS = 16384
_BLOCK_NAMES = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
_NAMES = {
    "visual.patch_embed.proj": "v.patch_embd",
    "visual.pos_embed": "v.position_embd",
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "visual.deepstack_merger_list.{}.norm": "v.mergers.{}.norm",
    "visual.deepstack_merger_list.{}.linear_fc1": "v.mergers.{}.fc1",
    "visual.deepstack_merger_list.{}.linear_fc2": "v.mergers.{}.fc2",
    **{f"visual.blocks.{{}}.{own}": f"v.blk.{{}}.{name}" for own, name in _BLOCK_NAMES.items()},
}


class Qwen3Vl(Encoder):
    name = "qwen3vl_merger"
    model_types = ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    architectures = ("qwen3vlmoe", "qwen35", "qwen35moe")
    folder_names = _NAMES
    row_token = "<|image_pad|>"
    around = ("<|vision_start|>", "<|vision_end|>")
    has_axes = True

    @classmethod
    def from_config(cls, config: Settings, processor: Settings) -> Sizes:
        vision = config.section("vision_config")
        patch = vision.get("patch_size", int, 16)
        merge = vision.get("spatial_merge_size", int, 2)
        row_pixels = max(1, patch * merge) ** 2
        pixels = processor.section("size")
        return Sizes(
            hidden=vision.get("hidden_size", int),
            blocks=vision.get("depth", int),
            heads=vision.get("num_heads", int),
            patch=patch,
            merge=merge,
            epsilon=1e-6,
            deepstack=whole_numbers(vision.get("deepstack_visual_indexes", list, [])),
            least_rows=pixels.get("shortest_edge", int, _USUAL_LEAST_ROWS * row_pixels) // row_pixels,
            most_rows=pixels.get("longest_edge", int, _USUAL_MOST_ROWS * row_pixels) // row_pixels,
        )

    @classmethod
    def from_metadata(cls, keys: Settings, usual: Sizes) -> Sizes:
        marks = keys.optional("is_deepstack_layers", Array)
        return replace(
            usual,
            merge=keys.get("spatial_merge_size", int, 2),
            deepstack=tuple(block for block, is_marked in enumerate(marks.numbers() if marks else ()) if is_marked),
            least_rows=_USUAL_LEAST_ROWS,
            most_rows=_USUAL_MOST_ROWS,
        )

    @classmethod
    def arrange(cls, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        """A folder numbers its mergers from 0, and GGUF by their blocks."""
        super().arrange(sizes, tensors)
        for index, block in enumerate(sizes.deepstack):
            for name in [name for name in tensors if name.startswith(f"v.mergers.{index}.")]:
                tensors[name.replace(f"mergers.{index}", f"deepstack.{block}")] = tensors.pop(name)
        frames = [as_columns(tensors.pop(name)) for name in (PATCH_KERNEL, f"{PATCH_KERNEL}.1") if name in tensors]
        values = COLOURS * sizes.patch**2
        shapes = [frame.shape for frame in frames]
        if shapes in ([(sizes.hidden, values)] * _FRAMES, [(sizes.hidden, _FRAMES * values)]):
            tensors[PATCH_KERNEL] = _sum_of_frames(frames, sizes)

    def shapes(self) -> Shapes:
        joined = self.joined_width
        shapes = super().shapes() | {POSITIONS: (max(1, self._table_side) ** 2, self.sizes.hidden)}
        shapes |= self._with_bias("mm.0", joined, joined) | self._with_bias("mm.2", self.out_width, joined)
        for block in self.sizes.deepstack:
            stem = f"v.deepstack.{block}."
            shapes |= self._norm_shapes(f"{stem}norm", joined) | self._with_bias(f"{stem}fc1", joined, joined)
            shapes |= self._with_bias(f"{stem}fc2", self.out_width, joined)
        return shapes

    def layout(self, image: Size) -> Layout:
        side = self.row_side
        least_rows = min(self.sizes.least_rows, self.most_rows)
        grid = [round(length / side) for length in image]
        if math.prod(grid) < least_rows:
            growth = math.sqrt(least_rows * side**2 / math.prod(image))
            grid = [math.ceil(length * growth / side) for length in image]
        if math.prod(grid) > self.most_rows:
            shrinkage = math.sqrt(math.prod(image) / (self.most_rows * side**2))
            grid = [math.floor(length / shrinkage / side) for length in image]
        # Only a very narrow image needs these bounds.
        columns, rows = (min(max(1, count), self.most_rows) for count in grid)
        return Layout((Size(columns * side, rows * side),), "bicubic", self.row_token * (columns * rows))

    def positions(self, tables: Mapping[str, Any], grid: Size) -> Any:
        """The table is resized bilinearly, with its corners aligned."""
        import numpy as np

        side = self._table_side

        def weights(count: int) -> Any:
            distances = np.linspace(0, side - 1, count)[:, None] - np.arange(side)
            return np.maximum(0, 1 - np.abs(distances)).astype(np.float32)

        by_row = (weights(grid.height) @ tables[POSITIONS].reshape(side, -1)).reshape(grid.height, side, -1)
        rows, columns = self.order(grid)
        return (weights(grid.width) @ by_row)[rows, columns]

    def build_projector(self, graph: GraphBuilder, joined: Rows, deepstack_block: int | None) -> Rows:
        norm, first, second = "v.post_ln", "mm.0", "mm.2"
        if deepstack_block is not None:
            norm, first, second = (f"v.deepstack.{deepstack_block}.{name}" for name in ("norm", "fc1", "fc2"))
        inner = graph.gelu(self._project(graph, self._norm(graph, joined, norm), first))
        return self._project(graph, inner, second)

    @property
    def rope(self) -> Rope:
        frequencies = self._axis_frequencies(_ROPE_BASE)
        pairs = len(frequencies)
        return Rope(2 * frequencies, axes=(ROW_AXIS,) * pairs + (COLUMN_AXIS,) * pairs)

    @property
    def _table_side(self) -> int:
        return math.isqrt(columns_in(self.checkpoint.tensors, "v.position_embd"))


def _sum_of_frames(kernels: list[Tensor], sizes: Sizes) -> Tensor:
    """GGUF has a kernel for each frame. A folder has a single kernel, of [colour, frame, y, x]."""

    def make(index: int, columns: range) -> Any:
        total: Any = sum(float_columns(kernel, 0, columns) for kernel in kernels)
        return total.reshape(len(columns), COLOURS, -1, sizes.patch**2).sum(axis=2).reshape(len(columns), -1)

    return recipes.made((sizes.hidden, COLOURS * sizes.patch**2), F32, make, *kernels)


ENCODER = Qwen3Vl
