"""Reads the tokenizer and chat template of a GGUF file or a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

from numoe.checkpoint.files import read_json
from numoe.checkpoint.gguf_file import Array, read_header
from numoe.checkpoint.gguf_model import shards_of
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import unsupported
from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer import Tokenizer, Vocabulary
from numoe_orchestrator.text_files import read_text

MAX_TEMPLATE_BYTES = 1 << 20

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# GGUF names a pre-tokenizer. Each is a series of splits.
_SPLITS = {"gpt-2": [_GPT2], "qwen2": [_QWEN2]} | {name: [r"\p{N}", _GPT2] for name in ("refact", "starcoder")}

_CONTROL, _USER_DEFINED = 3, 4
# Files often name just one of the tokens that end a turn.
_TURN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>")


def load_tokenizer(path: Path, chat_template: str | None = None) -> Tokenizer:
    vocabulary = _from_folder(path) if path.is_dir() else _from_gguf(shards_of(path)[0])
    return Tokenizer(vocabulary if chat_template is None else replace(vocabulary, chat_template=chat_template))


def _stop_tokens(model: tokenizers.Tokenizer | None, *named: object) -> frozenset[int]:
    ids = [*named, *(model.token_to_id(end) for end in _TURN_ENDS if model)]
    return frozenset(id for id in ids if type(id) is int and 0 <= id < 1 << 31)


def _from_gguf(path: Path) -> Vocabulary:
    metadata = read_header(path, with_tensors=False).metadata
    keys = Settings(metadata, path, "tokenizer.ggml.")
    bos, eos, *ends = (keys.optional(f"{name}_token_id", int) for name in ("bos", "eos", "eot", "eom"))
    kind = keys.get("model", str, "none")
    if kind not in ("gpt2", "none", "no_vocab"):
        raise unsupported(path, f"the tokenizer {kind!r}")
    model = _byte_pair_model(keys, path) if kind == "gpt2" else None
    size = model.get_vocab_size() if model else 0
    bos, eos = (id if id is not None and 0 <= id < size else None for id in (bos, eos))
    template = Settings(metadata, path).optional("tokenizer.chat_template", str)
    return Vocabulary(
        model, bos, eos, keys.get("add_bos_token", bool, False), _stop_tokens(model, eos, *ends), template
    )


def _byte_pair_model(keys: Settings, path: Path) -> tokenizers.Tokenizer:
    if (name := keys.get("pre", str)) not in _SPLITS:
        raise unsupported(path, f"the pre-tokenizer {name!r}")
    tokens, kinds = keys.get("tokens", Array).strings(), keys.optional("token_type", Array)
    merges = keys.optional("merges", Array)
    pairs: list[Any] = [tuple(merge.split(" ")) for merge in merges.strings()] if merges else []
    try:
        model = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, pairs))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} has a damaged tokenizer: {error}.") from None
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_tokens(
        [
            AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds.numbers() if kinds else (), strict=False)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    return model


def _from_folder(folder: Path) -> Vocabulary:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    model, config = _folder_model(folder), optional("tokenizer_config.json")

    def token_id(key: str) -> int | None:
        token = config.get(key)
        spelling = token.get("content") if isinstance(token, dict) else token
        return model.token_to_id(spelling) if model and isinstance(spelling, str) else None

    named = [optional(name).get("eos_token_id") for name in ("config.json", "generation_config.json")]
    ends = [id for ids in named for id in (ids if isinstance(ids, list) else [ids])]
    bos, eos = token_id("bos_token"), token_id("eos_token")
    adds_bos = model is not None and model.encode("").ids[:1] == [bos]
    return Vocabulary(model, bos, eos, adds_bos, _stop_tokens(model, eos, *ends), _folder_template(folder, config))


def _folder_model(folder: Path) -> tokenizers.Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        return None
    text = read_text(path, 256 << 20)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        read_json(path)  # It has better words for a file that is not JSON.
        raise InputError(f"{path} is not a tokenizer: {error}.") from None


def _folder_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file, MAX_TEMPLATE_BYTES)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = next(
            (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
        )
    return template if isinstance(template, str) else None
