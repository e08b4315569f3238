"""A model in one GGUF file, or split over several."""

import re
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import architectures
from numoe.checkpoint.gguf_file import Header, read_header
from numoe.checkpoint.model import Checkpoint, Config, Tensor
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.weight_types import F32, NATIVE, Q8_0
from numoe.errors import InputError

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def shards_of(path: Path) -> list[Path]:
    """All the files of a split, whichever of them the user named."""
    match = _SHARD.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    shards = [path.with_name(f"{match[1]}-{i + 1:05}-of-{match[3]}{match[4]}") for i in range(int(match[3]))]
    for shard in shards:
        if not shard.exists():
            raise InputError(f"{shard} is missing. A split model needs all {len(shards)} files in one folder.")
    return shards


def read(path: Path) -> Checkpoint:
    shards = shards_of(path)
    headers = [read_header(shard) for shard in shards]
    general = Settings(headers[0].metadata, path)
    if (count := general.get("split.count", int, 1)) > len(shards):
        raise InputError(f"{path} is one of {count} shards. Keep their names, like NAME-00001-of-{count:05}.gguf.")
    name = general.get("general.architecture", str)
    if (kind := general.get("general.type", str, "model")) in ("adapter", "mmproj", "imatrix") or name == "clip":
        what = {"adapter": "an adapter", "imatrix": "an importance matrix"}.get(kind, "a vision projector")
        raise InputError(f"{path} is {what}, not a model. Give the model's own GGUF file.")
    architecture = architectures.find(name, path)
    tensors = _gather(headers)
    config = _config(architecture, Settings(headers[0].metadata, path, f"{name}."), tensors, path)
    return Checkpoint(shards[0], architectures.check_config(config, path), tensors)


def _gather(headers: list[Header]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in (entry for header in headers for entry in header.tensors.items()):
        if len(tensor.shape) == 1 or "ffn_gate_inp" in name:
            tensor = replace(tensor, held_as=F32)
        elif tensor.type.number not in NATIVE:
            tensor = replace(tensor, held_as=Q8_0)
        if "ffn_gate_up_exps" in name and len(tensor.shape) == 3:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = tensor.halves()
        else:
            tensors[name] = tensor
    return tensors


def _config(architecture: architectures.Architecture, keys: Settings, tensors: dict[str, Tensor], path: Path) -> Config:
    hidden, heads = keys.get("embedding_length", int), keys.get("attention.head_count", int)
    head_size = keys.get("attention.key_length", int, hidden // max(1, heads))
    scaling = keys.get("rope.scaling.type", str, "linear")
    if scaling != "none" and (scaling != "linear" or keys.get("rope.scaling.factor", float, 1.0) not in (0, 1)):
        raise architectures.unsupported(path, f"the rope scaling {scaling!r}")
    if keys.get("rope.dimension_count", int, head_size) != head_size:
        raise architectures.unsupported(path, "rope on only a part of each head")
    if "token_embd.weight" not in tensors:
        raise InputError(f"{path} lacks the tensor token_embd.weight. It may hold only a vocabulary.")
    return Config(
        architecture=architecture.name,
        layers=keys.get("block_count", int),
        hidden=hidden,
        heads=heads,
        kv_heads=keys.get("attention.head_count_kv", int, heads),
        head_size=head_size,
        experts=keys.get("expert_count", int),
        top_k=keys.get("expert_used_count", int),
        expert_width=keys.optional("expert_feed_forward_length", int) or keys.get("feed_forward_length", int),
        vocabulary=tensors["token_embd.weight"].shape[0],
        context_length=keys.get("context_length", int),
        norm_epsilon=keys.get("attention.layer_norm_rms_epsilon", float),
        rope_base=keys.get("rope.freq_base", float, 10000.0),
        adjacent_rope=architecture.adjacent_rope_in_gguf,
        normalise_routes=keys.get("expert_weights_norm", bool, True),
        # For the scales, 0 also means that there is none.
        attention_scale=keys.optional("attention.scale", float) or max(1, head_size) ** -0.5,
        embedding_scale=keys.optional("embedding_scale", float) or 1.0,
        residual_scale=keys.optional("residual_scale", float) or 1.0,
        logit_divisor=keys.optional("logit_scale", float) or 1.0,
    )
