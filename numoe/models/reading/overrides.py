"""Applies the user's overrides to a checkpoint's settings. A scaled rope also lengthens the context."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint.changes import MetadataValue
from numoe.checkpoint.settings import Settings
from numoe.errors import InputError
from numoe.models.rope import folder_rope_section

Overrides = Mapping[str, MetadataValue]

_TYPE = "rope.scaling.type"
_FACTOR = "rope.scaling.factor"
_ORIGINAL = "rope.scaling.original_context_length"

# This maps GGUF's keys to those of a config.json's rope_scaling.
_FOLDER_KEYS = {
    _TYPE: "rope_type",
    _FACTOR: "factor",
    _ORIGINAL: "original_max_position_embeddings",
    "rope.freq_base": "rope_theta",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_beta_fast": "beta_fast",
}


def overridden_metadata(
    metadata: Mapping[str, Any], overrides: Overrides, architecture: str, path: Path
) -> dict[str, Any]:
    prefix = f"{architecture}."
    named = {prefix + key if key.startswith("rope.") else key: value for key, value in overrides.items()}
    for key in named.keys() - metadata.keys():
        if not key.startswith((prefix, "tokenizer.", "general.")):
            raise InputError(f"{path} has no key {key!r:.80} to override. Its own keys start with {prefix!r:.60}.")
    changed = {**metadata, **named}

    if named.get(prefix + _TYPE) == "none":
        changed[prefix + _FACTOR] = 1.0
    elif prefix + _FACTOR in named:
        keys = Settings(changed, path, prefix)
        trained = Settings(metadata, path, prefix).get("context_length", int)
        original = keys.optional(_ORIGINAL, int) or trained
        changed[prefix + _ORIGINAL] = original
        if prefix + "context_length" not in named:
            changed[prefix + "context_length"] = _scaled_length(trained, original, keys.get(_FACTOR, float))
    return changed


def overridden_config(config: Mapping[str, Any], overrides: Overrides, path: Path) -> dict[str, Any]:
    """A config.json has other keys than GGUF, so only its rope can be changed."""
    if not overrides:
        return dict(config)
    for key in overrides:
        if key not in _FOLDER_KEYS:
            raise InputError(f"{key!r:.80} can be overridden only in a GGUF file. Edit {path} instead.")
    keys = Settings(config, path)
    section = folder_rope_section(keys)
    rope = dict(keys.optional(section, dict) or {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError(f"{path} has a rope for each type of layer, which no flag can change. Edit that file instead.")
    had_scaling = rope.get("rope_type", rope.get("type", "default")) != "default"
    rope.update({_FOLDER_KEYS[key]: value for key, value in overrides.items()})
    changed = {**config, section: rope}

    if overrides.get(_TYPE) == "none":
        rope["factor"] = 1.0
    elif _FACTOR in overrides:
        if _TYPE not in overrides and not had_scaling:
            rope["rope_type"] = "linear"
        rope_keys = Settings(rope, path)
        trained = keys.get("max_position_embeddings", int)
        original = rope_keys.get(_FOLDER_KEYS[_ORIGINAL], int, trained)
        rope[_FOLDER_KEYS[_ORIGINAL]] = original
        changed["max_position_embeddings"] = _scaled_length(trained, original, rope_keys.get("factor", float))
    return changed


def _scaled_length(trained: int, original: int, factor: float) -> int:
    return max(trained, int(original * min(factor, 1 << 24)))
