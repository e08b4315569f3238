"""A model in a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import families
from numoe.checkpoint.blocks import assemble, stays_float32
from numoe.checkpoint.config import Config, Routing
from numoe.checkpoint.families.family import Family, FolderKeys
from numoe.checkpoint.files import read_json
from numoe.checkpoint.huggingface_names import renamed
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.rope import folder_scaling, make_rope
from numoe.checkpoint.safetensors_file import read_weights
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import bounded, check_config, refuse_any
from numoe.checkpoint.weight_types import F32, FLOATS, Q4_0, Q8_0, WeightType
from numoe.errors import InputError


def read(folder: Path, quantize: str) -> Checkpoint:
    if not (folder / "config.json").exists():
        hint = next((f" Give a file in it, such as {file.name}." for file in sorted(folder.glob("*.gguf"))), "")
        raise InputError(f"{folder} has no config.json, so it is not a Hugging Face model folder.{hint}")
    family, keys, config = read_config(folder / "config.json")
    tensors, skipped = renamed(read_weights(folder, _fp8_block(keys.quantization)), folder)
    if "output_norm.weight" in tensors:
        tensors["output_norm.weight"] = family.folder_norm(tensors["output_norm.weight"])
    has_extra_blocks = bool(keys.model.optional("num_nextn_predict_layers", int))
    found = assemble(Checkpoint(folder, config, tensors, skipped), family, family.folder_block, has_extra_blocks)
    return replace(found, tensors={n: replace(t, held_as=_held_as(n, t, quantize)) for n, t in found.tensors.items()})


def read_config(path: Path) -> tuple[Family, FolderKeys, Config]:
    values = read_json(path)
    whole = Settings(values, path)
    family = families.find(whole.get("model_type", str), path)
    model = Settings(values | (whole.optional("text_config", dict) or {}), path)
    rope, quantization = (
        Settings(next(filter(None, (model.optional(name, dict) for name in names)), {}), path)
        for names in (("rope_scaling", "rope_parameters"), ("quantization_config",))
    )
    keys = FolderKeys(model, rope, quantization)
    _refuse_unsupported(keys, path)
    return family, keys, check_config(family.folder_config(_config(family, keys, path), keys), path)


def _config(family: Family, folder: FolderKeys, path: Path) -> Config:
    keys, rope = folder.model, folder.rope
    layers = bounded("layers", keys.get("num_hidden_layers", int), path)
    hidden, heads = keys.get("hidden_size", int), bounded("heads", keys.get("num_attention_heads", int), path)
    head_size = keys.optional("qk_rope_head_dim", int) or keys.get("head_dim", int, hidden // heads)
    bounded("head_size", head_size, path)
    part = rope.optional("partial_rotary_factor", float) or keys.get("partial_rotary_factor", float, 1.0)
    rotated = int(head_size * part) if 0 < part <= 1 else 0
    base = rope.optional("rope_theta", float) or keys.get("rope_theta", float, 10000.0)
    scaling = folder_scaling(rope, length := keys.get("max_position_embeddings", int))
    counts = (keys.optional(name, int) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    experts = next(filter(None, counts), 0)
    width = experts and (keys.optional("moe_intermediate_size", int) or keys.get("intermediate_size", int))
    window = keys.get("use_sliding_window", bool, True) and keys.get("sliding_window", int, 0)
    kinds = keys.optional("layer_types", list)
    windowed = range(max(0, keys.get("max_window_layers", int, 0)), layers if window else 0)
    return Config(
        architecture=family.name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=keys.get("num_key_value_heads", int, heads),
        head_size=head_size,
        vocabulary=keys.get("vocab_size", int),
        context_length=length,
        norm_epsilon=keys.get("rms_norm_eps", float, 1e-6),
        attention_scale=head_size**-0.5,
        rope=make_rope(rotated, base, False, scaling, path),
        window=int(window),
        windowed=frozenset([n for n, kind in enumerate(kinds) if kind == "sliding_attention"] if kinds else windowed),
        experts=experts,
        expert_width=width,
        routing=Routing(
            top_k=experts and keys.get("num_experts_per_tok", int),
            normalise=keys.get("norm_topk_prob", bool, family.normalises_routes),
            scale=keys.get("routed_scaling_factor", float, 1.0),
            groups=keys.get("n_group", int, 1),
            used_groups=keys.get("topk_group", int, 1),
        ),
    )


def _refuse_unsupported(keys: FolderKeys, path: Path) -> None:
    activation, method = keys.model.get("hidden_act", str, "silu"), keys.quantization.optional("quant_method", str)
    known = ("full_attention", "sliding_attention", "linear_attention")
    others = [kind for kind in keys.model.optional("layer_types", list) or () if kind not in known]
    features = {
        f"the activation {activation!r:.40}": activation not in ("silu", "swish"),
        f"a quantization_config of the method {method!r:.40}": keys.model.optional("quantization_config", dict)
        and method not in ("fp8", "mxfp4"),
        f"the layer type {others[:1]!r:.40}": others,
        "clip_qkv": keys.model.optional("clip_qkv", float),
    }
    refuse_any(path, features)


def _fp8_block(keys: Settings) -> tuple[int, int]:
    match keys.optional("weight_block_size", list):
        case [int(columns), int(inputs)] if 0 < columns <= 65536 and 0 < inputs <= 65536:
            return columns, inputs
    return 65536 << 4, 65536  # One scale is for a whole matrix.


def _held_as(name: str, tensor: Tensor, quantize: str) -> WeightType:
    if stays_float32(name, tensor):
        return F32
    if quantize == "none" or tensor.shape[-1] % Q8_0.block_weights or tensor.type not in FLOATS:
        return tensor.type
    # The output layer loses the most to rounding, and the embeddings may be tied to it.
    return Q4_0 if quantize == "q4_0" and name.startswith("blk.") else Q8_0
