"""A model in one GGUF file, or split over several."""

import os
import re
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint import families
from numoe.checkpoint.blocks import assemble, stays_float32
from numoe.checkpoint.config import Config, Routing
from numoe.checkpoint.families.family import Family
from numoe.checkpoint.gguf_file import read_header
from numoe.checkpoint.gguf_keys import refuse_unread_keys
from numoe.checkpoint.model import Checkpoint, Tensor
from numoe.checkpoint.rope import gguf_scaling, make_rope
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import bounded, check_config, refuse_any
from numoe.checkpoint.weight_types import F32, NATIVE, Q8_0
from numoe.errors import InputError

_SOFTMAX, _SIGMOID = 1, 2
_VISION = ("v.", "mm.")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def splits_of(path: Path) -> list[Path]:
    """All the files of a split, whichever of them the user named."""
    match = _SHARD.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    shards = [path.with_name(f"{match[1]}-{i + 1:05}-of-{match[3]}{match[4]}") for i in range(int(match[3]))]
    for shard in shards:
        if not os.path.exists(shard):
            raise InputError(f"{shard} is missing. A split model needs all {len(shards)} files in one folder.")
    return shards


def read(path: Path) -> Checkpoint:
    shards = splits_of(path)
    headers = [read_header(shard) for shard in shards]
    general = Settings(headers[0].metadata, path)
    if (count := general.get("split.count", int, 1)) > len(shards):
        raise InputError(f"{path} is one of {count} shards. Keep their names, like NAME-00001-of-{count:05}.gguf.")
    for number, (shard, header) in enumerate(zip(shards, headers, strict=True)):
        if Settings(header.metadata, shard).get("split.no", int, number) != number:
            raise InputError(f"{shard} is another shard than its name says. Give the files their names back.")
    name = general.get("general.architecture", str)
    if (kind := general.get("general.type", str, "model")) in ("adapter", "mmproj", "imatrix") or name == "clip":
        what = {"adapter": "an adapter", "imatrix": "an importance matrix"}.get(kind, "a vision projector")
        raise InputError(f"{path} is {what}, not a model. Give the model's own GGUF file.")
    family, keys = families.find(name, path), Settings(headers[0].metadata, path, f"{name}.")
    stored = {name: _held(name, tensor) for header in headers for name, tensor in header.tensors.items()}
    if len(stored) < sum(len(header.tensors) for header in headers):
        raise InputError(f"{path}: two shards have the same tensor. They may come from different splits.")
    skipped = {name: stored.pop(name) for name in list(stored) if name.startswith(_VISION)}
    if "token_embd.weight" not in stored:
        raise InputError(f"{path} lacks the tensor token_embd.weight. It may hold only a vocabulary.")
    extra_blocks = keys.get("nextn_predict_layers", int, 0)
    config = family.gguf_config(_config(family, keys, extra_blocks, stored), keys)
    refuse_unread_keys(keys.unread(), headers[0].metadata, name, path)
    found = Checkpoint(shards[0], check_config(config, path), stored, skipped)
    return assemble(found, family, family.gguf_block, extra_blocks > 0)


def _held(name: str, tensor: Tensor) -> Tensor:
    if stays_float32(name, tensor):
        return replace(tensor, held_as=F32)
    return tensor if tensor.type.number in NATIVE else replace(tensor, held_as=Q8_0)


def _config(family: Family, keys: Settings, extra_blocks: int, stored: dict[str, Tensor]) -> Config:
    # Early GLM files do not name their gating. Only sigmoid routers have a bias on their choice.
    is_biased = any(name.endswith(".exp_probs_b.bias") for name in stored)
    path, gating = keys.where, keys.optional("expert_gating_func", int) or (_SIGMOID if is_biased else _SOFTMAX)
    refuse_any(path, {f"the gating function {gating}": gating not in (_SOFTMAX, _SIGMOID)})
    hidden, heads = keys.get("embedding_length", int), bounded("heads", keys.get("attention.head_count", int), path)
    head_size = keys.get("attention.key_length", int, hidden // heads)
    rotated, base = keys.get("rope.dimension_count", int, head_size), keys.get("rope.freq_base", float, 10000.0)
    experts = keys.get("expert_count", int, 0)
    return Config(
        architecture=family.name,
        layers=bounded("layers", keys.get("block_count", int) - extra_blocks, path),
        hidden=hidden,
        heads=heads,
        kv_heads=keys.get("attention.head_count_kv", int, heads),
        head_size=head_size,
        vocabulary=stored["token_embd.weight"].shape[0],
        context_length=keys.get("context_length", int),
        norm_epsilon=keys.get("attention.layer_norm_rms_epsilon", float),
        attention_scale=max(1, head_size) ** -0.5,
        rope=make_rope(rotated, base, family.adjacent_rope_in_gguf, gguf_scaling(keys), path),
        experts=experts,
        routing=Routing(
            top_k=experts and keys.get("expert_used_count", int),
            normalise=keys.get("expert_weights_norm", bool, family.normalises_routes),
            is_sigmoid=gating == _SIGMOID,
            scale=keys.optional("expert_weights_scale", float) or 1.0,
            groups=keys.optional("expert_group_count", int) or 1,
            used_groups=keys.optional("expert_group_used_count", int) or 1,
        ),
    )
