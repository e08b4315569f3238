"""Refuses a GGUF file whose metadata asks for arithmetic that numoe would leave out."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numoe.checkpoint.gguf_file import Array
from numoe.checkpoint.settings import unsupported

# These say where a file came from, or describe its tokenizer, or a vision tower that is skipped.
_HARMLESS_SECTIONS = ("general", "tokenizer", "split", "quantize", "imatrix", "training", "clip")

# An architecture's keys that repeat what the tensors' shapes say, or that matter only to images or embeddings.
_HARMLESS_KEYS = re.compile(
    r"vocab_size|(expert_(shared_)?)?feed_forward_length|expert_(shared|used)_count|leading_dense_block_count"
    r"|attention\.(q_lora_rank|value_length|recurrent_layers)|ssm\.inner_size"
    r"|full_attention_interval|rope\.scaling\.finetuned|tensor_data_layout|pooling_type|classifier\.output_labels"
    r"|rope\.dimension_sections|.*mrope.*|vision\..*|.*_token_id"
)
_ROTATED_WEIGHTS = re.compile(r"^prism\.|hadamard", re.IGNORECASE)


def refuse_unread_keys(unread: Mapping[str, Any], metadata: Mapping[str, Any], architecture: str, path: Path) -> None:
    """`unread` has the architecture's keys that its family did not look at, without the architecture's name."""
    context = metadata.get(f"{architecture}.context_length")
    # With these values, a key says what numoe does anyway.
    usual = {
        "attention.causal": True,
        "rope.freq_base_swa": metadata.get(f"{architecture}.rope.freq_base"),
        "rope.scaling.yarn_attn_factor": 1,
        "rope.scaling.yarn_ext_factor": 1,
        "ssm.v_head_reordered": True,
    }
    for key, value in unread.items():
        is_usual = (value == usual[key]) if key in usual else _is_off(value)
        is_whole_context = key == "attention.sliding_window" and type(value) is int and value >= (context or 0)
        if not (is_usual or is_whole_context or _HARMLESS_KEYS.fullmatch(key)):
            raise unsupported(path, f"the key {f'{architecture}.{key}'!r:.200}")
    for key, value in metadata.items():
        if key.partition(".")[0] in (architecture, *_HARMLESS_SECTIONS) or key == "diffusion.canvas_length":
            continue
        # Publishers add notes under their own names. A note is text, and a setting is not.
        is_note = isinstance(value, str) or (isinstance(value, Array) and not value.numbers())
        if _ROTATED_WEIGHTS.search(key) or not (is_note or _is_off(value)):
            raise unsupported(path, f"the key {key!r:.200}")


def _is_off(value: Any) -> bool:
    if isinstance(value, Array):
        return not any(value.numbers()) and not value.strings()
    return not value
