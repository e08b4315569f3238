"""What all image encoders share, and a vision transformer with layer norms, which each encoder overrides as it needs.

A picture is cut into patches, and squares of `merge` by `merge` patches become its rows. The patches are ordered square
by square, so joining a square's patches moves no value. Arrays are numpy's, which only a worker imports.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from numoe.checkpoint import recipes
from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Attention, Rope
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Vector
from numoe.models.families.family import columns_in
from numoe.models.sublayers.base import Shapes

CACHE = "attention"  # No block needs another's keys and values, so all have the same cache.
PATCH_KERNEL = "v.patch_embd.weight"
POSITIONS = "v.position_embd.weight"
COLOURS = 3
ROW_AXIS = 1  # These are the numbers that `Rope.axes` has.
COLUMN_AXIS = 2


class Size(NamedTuple):
    width: int
    height: int


class Layout(NamedTuple):
    """How an image becomes pictures and text."""

    sizes: tuple[Size, ...]  # The image is resized to each of these in turn.
    filter: Literal["bicubic", "lanczos"]
    text: str  # This stands for the image in the prompt. It has the encoder's `row_token` for each row of each picture.
    tile: int = 0  # If this is set, the pictures are squares of this side, row by row, and then the whole image as one.


@dataclass(frozen=True)
class Sizes:
    hidden: int
    blocks: int
    heads: int
    patch: int  # This is the side of a patch, in pixels.
    merge: int
    epsilon: float
    mean: tuple[float, ...] = (0.5,) * COLOURS
    deviation: tuple[float, ...] = (0.5,) * COLOURS
    deepstack: tuple[int, ...] = ()  # After each of these blocks, a projector makes values for a block of the text.
    longest_side: int = 0
    least_rows: int = 1
    most_rows: int = 0  # This is the model's own limit for a picture.
    sees_ahead: bool = False  # A picture's rows see each other, in the language model's layers that have a window.


@dataclass(frozen=True)
class Encoder(ABC):
    checkpoint: Checkpoint
    sizes: Sizes
    out_width: int  # This is the language model's width.

    name: ClassVar[str]  # This is GGUF's projector type.
    model_types: ClassVar[tuple[str, ...]]  # These are Hugging Face's.
    architectures: ClassVar[tuple[str, ...]]  # The encoder goes with these language models.
    folder_names: ClassVar[Mapping[str, str]]  # These are GGUF's names. {} stands for a number.
    row_token: ClassVar[str]  # A chat template writes this for an image, once.
    around: ClassVar[tuple[str, str]] = ("", "")  # The template also writes these before and after that token.
    has_axes: ClassVar[bool] = False  # The language model's rope turns by a picture's rows and columns.

    # These methods read the settings and the tensors.

    @classmethod
    @abstractmethod
    def from_config(cls, config: Settings, processor: Settings) -> Sizes: ...

    @classmethod
    @abstractmethod
    def from_metadata(cls, keys: Settings, usual: Sizes) -> Sizes:
        """`usual` has what every mmproj says."""

    @classmethod
    def arrange(cls, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        """Brings the tensors into the form that `shapes` names."""
        if PATCH_KERNEL in tensors:
            tensors[PATCH_KERNEL] = as_columns(tensors[PATCH_KERNEL])
        for block in range(sizes.blocks):
            stem = f"v.blk.{block}."
            for ending in ("weight", "bias"):
                fused = tensors.get(f"{stem}attn_qkv.{ending}")
                if fused and fused.shape[0] == 3 * sizes.hidden:
                    pieces = recipes.pieces(tensors.pop(f"{stem}attn_qkv.{ending}"), [sizes.hidden] * 3)
                    tensors.update(zip([f"{stem}attn_{name}.{ending}" for name in "qkv"], pieces, strict=True))

    def shapes(self) -> Shapes:
        hidden = self.sizes.hidden
        shapes = self._with_bias("v.patch_embd", hidden, self.patch_values) | self._norm_shapes("v.post_ln", hidden)
        for block in range(self.sizes.blocks):
            stem = f"v.blk.{block}."
            width = columns_in(self.checkpoint.tensors, f"{stem}ffn_up")
            shapes |= self._norm_shapes(f"{stem}ln1", hidden) | self._norm_shapes(f"{stem}ln2", hidden)
            for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
                shapes |= self._with_bias(stem + name, hidden, hidden)
            shapes |= self._with_bias(f"{stem}ffn_up", width, hidden)
            shapes |= self._with_bias(f"{stem}ffn_down", hidden, width)
        return shapes

    # These say how large things are.

    @property
    def head_size(self) -> int:
        return self.sizes.hidden // self.sizes.heads

    @property
    def row_side(self) -> int:
        """A row stands for a square of this many pixels."""
        return self.sizes.patch * self.sizes.merge

    @property
    def most_rows(self) -> int:
        return self.sizes.most_rows

    @property
    def most_patches(self) -> int:
        return self.most_rows * self.sizes.merge**2

    @property
    def patch_values(self) -> int:
        return COLOURS * self.sizes.patch**2

    @property
    def joined_width(self) -> int:
        return self.sizes.hidden * self.sizes.merge**2

    @property
    def row_width(self) -> int:
        """A picture's row has the final projector's values, and then those of the others."""
        return self.out_width * (1 + len(self.sizes.deepstack))

    def takes(self, rows: int, columns: int) -> bool:
        """Says whether a picture may have this grid, given that it has no more than `most_rows`."""
        return True

    @abstractmethod
    def layout(self, image: Size) -> Layout: ...

    # These prepare a picture. `grid` is its size in patches.

    def order(self, grid: Size) -> Any:
        """Returns each patch's row and column, in the encoder's order."""
        import numpy as np

        merge = self.sizes.merge
        places = np.indices((grid.height, grid.width)).reshape(2, grid.height // merge, merge, -1, merge)
        return places.transpose(0, 1, 3, 2, 4).reshape(2, -1)

    @property
    def mean_and_deviation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each colour is standardised by these."""
        return self.sizes.mean, self.sizes.deviation

    def patches(self, pixels: Any) -> Any:
        """Turns [y, x, colour] bytes into [patch, colour * y * x] floats."""
        import numpy as np

        patch = self.sizes.patch
        height, width, _ = pixels.shape
        mean, deviation = np.array(self.mean_and_deviation, np.float32)
        values = (pixels / np.float32(255) - mean) / deviation
        by_patch = values.reshape(height // patch, patch, width // patch, patch, COLOURS).transpose(0, 2, 4, 1, 3)
        rows, columns = self.order(Size(width // patch, height // patch))
        return by_patch[rows, columns].reshape(len(rows), -1)

    def read_tables(self) -> dict[str, Any]:
        """Returns the weights that are used outside the kernels."""
        table = self.checkpoint.tensors[POSITIONS]
        return {POSITIONS: float_columns(table, 0, range(table.columns))}

    @abstractmethod
    def positions(self, tables: Mapping[str, Any], grid: Size) -> Any:
        """Returns what is added to each patch's embedding."""

    def joined(self, tables: Mapping[str, Any], states: Any) -> Any:
        """Turns [patch, hidden] into a projector's input."""
        return states.reshape(-1, self.joined_width)

    # These build the forward pass. The residual stream is changed in place.

    def build_start(self, graph: GraphBuilder, x: Rows, patches: Rows) -> None:
        """`x` has the positions' embeddings."""
        graph.add(x, self._project(graph, patches, "v.patch_embd"))

    def build_block(self, graph: GraphBuilder, x: Rows, block: int) -> None:
        stem = f"v.blk.{block}."
        normed = self._norm(graph, x, f"{stem}ln1")
        queries, keys, values = graph.project(normed, *(self._matrix(f"{stem}attn_{name}") for name in "qkv"))
        attention = Attention(self.head_size, self.rope, self.head_size**-0.5, sees_ahead=True)
        graph.add(x, self._project(graph, graph.attend(queries, keys, values, attention, CACHE), f"{stem}attn_out"))
        inner = graph.gelu(self._project(graph, self._norm(graph, x, f"{stem}ln2"), f"{stem}ffn_up"))
        graph.add(x, self._project(graph, inner, f"{stem}ffn_down"))

    @abstractmethod
    def build_projector(self, graph: GraphBuilder, joined: Rows, deepstack_block: int | None) -> Rows: ...

    @property
    def rope(self) -> Rope:
        return Rope()

    def _axis_frequencies(self, base: float) -> tuple[float, ...]:
        """Returns the rope's frequencies for one axis of the grid, which turns half of each head."""
        pairs = self.head_size // 4
        return tuple(base ** (-pair / pairs) for pair in range(pairs))

    def _matrix(self, stem: str) -> Matrix:
        has_bias = f"{stem}.bias" in self.checkpoint.tensors
        return Matrix(f"{stem}.weight", bias=Vector(f"{stem}.bias") if has_bias else None)

    def _project(self, graph: GraphBuilder, x: Rows, stem: str) -> Rows:
        return graph.project(x, self._matrix(stem))[0]

    def _norm(self, graph: GraphBuilder, x: Rows, stem: str) -> Rows:
        has_bias = f"{stem}.bias" in self.checkpoint.tensors
        return graph.norm(x, f"{stem}.weight", self.sizes.epsilon, f"{stem}.bias" if has_bias else None)

    @staticmethod
    def _with_bias(stem: str, columns: int, inputs: int) -> Shapes:
        return {f"{stem}.weight": (columns, inputs), f"{stem}.bias": (columns,)}

    @staticmethod
    def _norm_shapes(stem: str, size: int) -> Shapes:
        return {f"{stem}.weight": (size,), f"{stem}.bias": (size,)}


def as_columns(kernel: Tensor) -> Tensor:
    """Turns a stored convolution's kernel into a matrix that has a column for each output."""
    return replace(kernel, shape=(kernel.shape[0], math.prod(kernel.shape[1:])), extents=kernel.extents[:1])
