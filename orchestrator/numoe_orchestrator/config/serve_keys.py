"""Makes a key of the deployment file's `serve` section from each flag of `numoe serve` that has no other key."""

import argparse
import math
from typing import Annotated, Any

from pydantic import Field

from numoe_orchestrator.config.file_values import JsonSchema, ValueKind, as_list, one_of
from numoe_orchestrator.config.flags.parsing import FlagParser
from numoe_orchestrator.config.flags.serving import add_serve_flags

# These flags, named by their destinations, have keys that deployment.py declares.
_WITH_OTHER_KEYS = """
    model hf_repo hf_file ctx_size ubatch_size batch_size quantize cache_type_k cache_type_v swa_full mtp
    lora override_kv
    rope_scaling rope_scale rope_freq_scale rope_freq_base yarn_orig_ctx yarn_attn_factor yarn_beta_slow yarn_beta_fast
    cpu_workers threads threads_batch cpu_range cpu_mask isa split repack expert_profile
    n_gpu_layers cpu_moe n_cpu_moe override_tensor tensor_split no_host offload_rows expert_cache
    model_draft hf_repo_draft gpu_layers_draft cpu_moe_draft n_cpu_moe_draft
    grpc http metrics_listen cors_origin cache_dir cache_disk models_dir pooling mmproj image_max_tokens
"""
_KEYLESS = ("help", "file", "api_key", "hf_token")  # A file names its secrets, and never holds them.
_RENAMED = {"metrics": "llama_metrics"}  # The key `metrics` is an address.

_SCALAR: JsonSchema = {"type": ["string", "number", "boolean"]}


def _actions_by_key() -> dict[str, argparse.Action]:
    parser = FlagParser()
    add_serve_flags(parser)
    left_out = {*_KEYLESS, *_WITH_OTHER_KEYS.split()}
    actions = {}
    for action in parser.actions:
        if action.dest not in left_out:
            name = long_flag_of(action).removeprefix("--").replace("-", "_")
            actions[_RENAMED.get(name, name)] = action
    return actions


def long_flag_of(action: argparse.Action) -> str:
    return next(flag for flag in action.option_strings if flag.startswith("--"))


ACTIONS = _actions_by_key()


def is_switch(action: argparse.Action) -> bool:
    return action.nargs == 0


def is_repeatable(action: argparse.Action) -> bool:
    return isinstance(action, argparse._AppendAction)


def is_path(action: argparse.Action) -> bool:
    return action.metavar == "FILE"


def read_word(action: argparse.Action, word: Any) -> Any:
    """Checks a value as its flag does. A number stays a number, and anything else stays as it was typed."""
    if not isinstance(word, str | int | float):
        raise ValueError("give one value, as on the command line. JSON goes in quotes.")
    convert: Any = action.type or str
    try:
        value = convert(str(word))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{error}.") from None
    except ValueError:
        raise ValueError(f"{word!r:.60} is not a number.") from None
    if action.choices and value not in action.choices:
        raise ValueError(f"{word!r:.60} is not one of: {', '.join(action.choices)}.")
    return value if isinstance(value, int | float) and math.isfinite(value) else str(word)


def serve_fields() -> dict[str, Any]:
    """Returns the keys as pydantic's `create_model` takes them."""
    return {
        key: (Annotated[Any, _kind_of(action)], Field(None, description=f"As {long_flag_of(action)}: {action.help}"))
        for key, action in ACTIONS.items()
    }


def _kind_of(action: argparse.Action) -> ValueKind:
    if is_switch(action):
        return one_of(bool)
    if is_repeatable(action):
        listed = {"type": "array", "items": _SCALAR}
        return ValueKind(lambda words: [read_word(action, word) for word in as_list(words)], _SCALAR, listed)
    return ValueKind(lambda word: read_word(action, word), _SCALAR)
