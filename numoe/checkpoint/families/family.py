"""What a family's file can say."""

from dataclasses import dataclass
from typing import NamedTuple

from numoe.checkpoint.config import Config
from numoe.checkpoint.model import Tensor
from numoe.checkpoint.settings import Settings

Block = dict[str, Tensor]  # by GGUF's names, without "blk.N."

QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
HEAD_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")
SHARED_EXPERT = ("ffn_gate_shexp.weight", "ffn_up_shexp.weight", "ffn_down_shexp.weight")
GATED_SHARED_EXPERT = (*SHARED_EXPERT, "ffn_gate_inp_shexp.weight")


class FolderKeys(NamedTuple):
    """config.json, and two mappings in it."""

    model: Settings
    rope: Settings
    quantization: Settings


@dataclass(frozen=True)
class Family:
    """The methods get what the settings that all families share have made of a file, and amend it."""

    name: str  # GGUF's
    model_types: tuple[str, ...]  # Hugging Face's
    needs: tuple[str, ...] = ()  # tensors beyond the plain ones, in each block that can have them
    allows: tuple[str, ...] = ()
    adjacent_rope_in_gguf: bool = False
    normalises_routes: bool = True  # unless the file says

    def gguf_config(self, c: Config, keys: Settings) -> Config:
        return c

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        return c

    def gguf_block(self, block: Block, c: Config) -> None:
        """Rearranges it. A tensor that makes no sense is left as it is, for the check of shapes to report."""

    def folder_block(self, block: Block, c: Config) -> None:
        self.gguf_block(block, c)

    def folder_norm(self, weight: Tensor) -> Tensor:
        return weight


def take(block: Block, name: str, *shape: int, unless: tuple[str, ...] = ()) -> Tensor | None:
    """Removes the tensor, if the block has it in that shape, and has none of the tensors that it would replace."""
    if not block.keys().isdisjoint(unless):
        return None
    return block.pop(name) if name in block and block[name].shape == shape and all(shape) else None
