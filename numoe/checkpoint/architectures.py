"""The model families that numoe runs, and the tensors that each must have."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

from numoe.checkpoint.model import Checkpoint, Config
from numoe.errors import InputError


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's, and the name of its module in numoe_worker.models
    model_type: str  # Hugging Face's
    adjacent_rope_in_gguf: bool = False
    head_norms: bool = False
    always_normalises_routes: bool = False


ARCHITECTURES = (
    Architecture("granitemoe", "granitemoe", adjacent_rope_in_gguf=True, always_normalises_routes=True),
    Architecture("qwen3moe", "qwen3_moe", head_norms=True),
)

LIMITS = {
    "layers": 1024,
    "hidden": 65536,
    "heads": 256,
    "kv_heads": 256,
    "head_size": 512,
    "experts": 4096,
    "top_k": 64,
    "expert_width": 65536,
    "vocabulary": 1 << 20,
    "context_length": 1 << 24,
}


def find(name: object, where: Path | str) -> Architecture:
    for architecture in ARCHITECTURES:
        if name in (architecture.name, architecture.model_type):
            return architecture
    known = " and ".join(architecture.name for architecture in ARCHITECTURES)
    raise InputError(f"{where} has the architecture {name!r}, which numoe does not run. It runs {known}.")


def unsupported(where: Path, feature: str) -> InputError:
    return InputError(f"{where} uses {feature}, which numoe does not implement.")


def check_config(config: Config, where: Path) -> Config:
    for field in fields(config):
        value = getattr(config, field.name)
        if field.type is int and not 1 <= value <= LIMITS[field.name]:
            raise InputError(f"{where}: {field.name} is {value}, but must be from 1 to {LIMITS[field.name]}.")
        if field.type is float and not 0 < value < math.inf:
            raise InputError(f"{where}: {field.name} is {value}, but must be a positive number.")
    if config.heads % config.kv_heads:
        raise InputError(f"{where}: {config.heads} heads cannot share {config.kv_heads} KV heads evenly.")
    if config.head_size % 2:
        raise InputError(f"{where}: a head of {config.head_size} values cannot be rotated in pairs.")
    if config.top_k > config.experts:
        raise InputError(f"{where}: each token is to use {config.top_k} of only {config.experts} experts.")
    return config


def expected_shapes(c: Config) -> dict[str, tuple[int, ...]]:
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (c.hidden,),
        "attn_q": (c.heads * c.head_size, c.hidden),
        "attn_k": (c.kv_heads * c.head_size, c.hidden),
        "attn_v": (c.kv_heads * c.head_size, c.hidden),
        "attn_output": (c.hidden, c.heads * c.head_size),
        "ffn_norm": (c.hidden,),
        "ffn_gate_inp": (c.experts, c.hidden),
        "ffn_gate_exps": (c.experts, c.expert_width, c.hidden),
        "ffn_up_exps": (c.experts, c.expert_width, c.hidden),
        "ffn_down_exps": (c.experts, c.hidden, c.expert_width),
    }
    if find(c.architecture, "").head_norms:
        block |= {"attn_q_norm": (c.head_size,), "attn_k_norm": (c.head_size,)}
    shapes = {f"blk.{layer}.{name}.weight": shape for layer in range(c.layers) for name, shape in block.items()}
    table = (c.vocabulary, c.hidden)
    return shapes | {"token_embd.weight": table, "output_norm.weight": (c.hidden,), "output.weight": table}


def check_tensors(checkpoint: Checkpoint) -> None:
    """A tensor too many is an error as well: leaving it out would give fluent nonsense."""
    expected = expected_shapes(checkpoint.config)
    for name, tensor in checkpoint.tensors.items():
        if name not in expected:
            raise unsupported(checkpoint.path, f"the tensor {name!r}")
        if tensor.shape != expected[name]:
            raise InputError(
                f"{checkpoint.path}: {name} has the shape {tensor.shape}, but the configuration needs {expected[name]}."
            )
    for name in expected:
        if name not in checkpoint.tensors and name != "output.weight":  # It may be tied to the embeddings.
            raise InputError(f"{checkpoint.path} lacks the tensor {name}. Download or convert the model again.")
