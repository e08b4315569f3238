"""SmolVLM's and Idefics3's encoder: SigLIP, on tiles of one size."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Tensor
from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows
from numoe.limits import round_up
from numoe.models.families.family import columns_in
from numoe.models.sublayers.base import Shapes
from numoe.models.vision.encoder import POSITIONS, Encoder, Layout, Size, Sizes

_BORDER = "<fake_token_around_image>"
_USUAL_TILES = 4  # The longest side has this many, unless the files say otherwise.
_BLOCK_NAMES = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_NAMES = {
    "vision_model.embeddings.patch_embedding": "v.patch_embd",
    "vision_model.embeddings.position_embedding": "v.position_embd",
    "vision_model.post_layernorm": "v.post_ln",
    "connector.modality_projection.proj": "mm.model.fc",
    **{f"vision_model.encoder.layers.{{}}.{own}": f"v.blk.{{}}.{name}" for own, name in _BLOCK_NAMES.items()},
}


class Idefics3(Encoder):
    name = "idefics3"
    model_types = ("idefics3", "smolvlm")
    architectures = ("llama",)
    folder_names = _NAMES
    row_token = "<image>"

    @classmethod
    def from_config(cls, config: Settings, processor: Settings) -> Sizes:
        vision = config.section("vision_config")
        tile = vision.get("image_size", int, 224)
        return Sizes(
            hidden=vision.get("hidden_size", int, 1152),
            blocks=vision.get("num_hidden_layers", int, 12),
            heads=vision.get("num_attention_heads", int, 16),
            patch=vision.get("patch_size", int, 32),
            merge=config.get("scale_factor", int, 2),
            epsilon=vision.get("layer_norm_eps", float, 1e-6),
            longest_side=processor.section("size").get("longest_edge", int, _USUAL_TILES * tile),
        )

    @classmethod
    def from_metadata(cls, keys: Settings, usual: Sizes) -> Sizes:
        longest_side = keys.get("preproc_image_size", int, _USUAL_TILES * keys.get("image_size", int))
        return replace(usual, merge=keys.get("projector.scale_factor", int), longest_side=longest_side)

    @classmethod
    def arrange(cls, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        """Older files have the names of up and down swapped."""
        super().arrange(sizes, tensors)
        for block in range(sizes.blocks):
            names = [f"v.blk.{block}.ffn_{name}.{ending}" for ending in ("weight", "bias") for name in ("up", "down")]
            if all(name in tensors for name in names) and tensors[names[0]].shape[-1] != sizes.hidden:
                up, down, up_bias, down_bias = (tensors[name] for name in names)
                tensors.update(zip(names, (down, up, down_bias, up_bias), strict=True))

    def shapes(self) -> Shapes:
        own = {
            POSITIONS: (self.most_patches, self.sizes.hidden),
            "mm.model.fc.weight": (self.out_width, self.joined_width),
        }
        return super().shapes() | own

    @property
    def most_rows(self) -> int:
        return (math.isqrt(columns_in(self.checkpoint.tensors, "v.position_embd")) // self.sizes.merge) ** 2

    def takes(self, rows: int, columns: int) -> bool:
        return rows == columns == math.isqrt(self.most_rows)

    def layout(self, image: Size) -> Layout:
        tile = math.isqrt(self.most_rows) * self.row_side
        rows = self.row_token * self.most_rows
        whole = f"{_BORDER}<global-img>{rows}{_BORDER}"
        scaled = _with_longest_side(image, self.sizes.longest_side, shorter_step=2)
        tiled = _with_longest_side(scaled, round_up(max(scaled), tile), shorter_step=tile)
        if max(tiled) == tile:
            return Layout((scaled, tiled), "lanczos", whole)
        text = ""
        for row in range(1, 1 + tiled.height // tile):
            text += "".join(f"{_BORDER}<row_{row}_col_{column}>{rows}" for column in range(1, 1 + tiled.width // tile))
            text += "\n"
        return Layout((scaled, tiled), "lanczos", f"{text}\n{whole}", tile)

    def positions(self, tables: Mapping[str, Any], grid: Size) -> Any:
        rows, columns = self.order(grid)
        return tables[POSITIONS][rows * grid.width + columns]

    def build_projector(self, graph: GraphBuilder, joined: Rows, deepstack_block: int | None) -> Rows:
        return self._project(graph, self._norm(graph, joined, "v.post_ln"), "mm.model.fc")


def _with_longest_side(size: Size, longest: int, shorter_step: int) -> Size:
    """The shorter side is rounded down to a pixel, and then up to its step."""
    aspect = size.width / size.height
    if size.width >= size.height:
        return Size(longest, round_up(max(1, int(longest / aspect)), shorter_step))
    return Size(round_up(max(1, int(longest * aspect)), shorter_step), longest)


ENCODER = Idefics3
