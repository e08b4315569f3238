"""A Hugging Face folder's tokenizer and chat template."""

import base64
from pathlib import Path
from typing import Any

import tokenizers

from numoe.checkpoint.files import read_json
from numoe.checkpoint.validity import unsupported
from numoe.errors import InputError
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.text.tokenizer import byte_pairs
from numoe_orchestrator.text.tokenizer.pre_tokenizers import KIMI
from numoe_orchestrator.text.tokenizer.tokenizer import SPACE, Vocabulary, byte_of_character

MAX_TEMPLATE_BYTES = 1 << 20
MAX_TOKENIZER_BYTES = 256 << 20


def read_folder(folder: Path) -> Vocabulary:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config, model = optional("tokenizer_config.json"), None
    if (path := folder / "tokenizer.json").exists():
        model = _from_json(path, config)
    elif (path := folder / "tiktoken.model").exists():
        model = _from_tiktoken(path, config)

    def token_id(key: str) -> int | None:
        token = config.get(key)
        spelling = token.get("content") if isinstance(token, dict) else token
        return model.token_to_id(spelling) if model and isinstance(spelling, str) else None

    bos, eos = token_id("bos_token"), token_id("eos_token")
    named = [eos, *(optional(name).get("eos_token_id") for name in ("config.json", "generation_config.json"))]
    ends = frozenset(id for ids in named for id in (ids if isinstance(ids, list) else [ids]) if type(id) is int)
    adds_bos = model is not None and model.encode("").ids[:1] == [bos]
    return Vocabulary(
        model, bos, eos, adds_bos, ends, _template(folder, config, "default"), _template(folder, config, "tool_use")
    )


def _from_json(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    text = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        with byte_pairs.blaming(path):
            model = tokenizers.Tokenizer.from_str(text)
    except InputError:
        read_json(path)  # It has better words for a file that is not JSON.
        raise
    if (unknown := _missing_unknown(model)) is not None:
        raise InputError(f"{path} has a damaged tokenizer: its unk_token, {unknown!r:.60}, is not in its vocabulary.")
    model.no_padding()
    model.no_truncation()
    added = model.get_added_tokens_decoder().values()
    model.add_special_tokens([token for token in added if byte_pairs.looks_like_control(token.content)])
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(model.model, "byte_fallback", False):
        # For this class, transformers goes by the configuration and not by what tokenizer.json says about spaces.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        model.normalizer = tokenizers.normalizers.Sequence([])
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    return model


def _missing_unknown(model: tokenizers.Tokenizer) -> str | None:
    """The library would notice only when some text needs it. No text does if every byte has a token."""
    unknown: str | None = getattr(model.model, "unk_token", None)
    if unknown is None or model.model.token_to_id(unknown) is not None:
        return None
    spellings = [f"<0x{byte:02X}>" for byte in range(256)] if getattr(model.model, "byte_fallback", False) else []
    spellings = spellings or [*byte_of_character()] * ("ByteLevel" in repr(model.pre_tokenizer))
    return None if spellings and None not in map(model.model.token_to_id, spellings) else unknown


def _from_tiktoken(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """Each line has a token in base64, and its rank. How to cut words is in the model's code, so it goes by class."""
    if (name := config.get("tokenizer_class")) != "TikTokenTokenizer":
        raise unsupported(path, f"the tokenizer class {name!r:.60}")
    spellings, ids = {byte: character for character, byte in byte_of_character().items()}, {}
    for number, line in enumerate(read_text(path, MAX_TOKENIZER_BYTES).splitlines()):
        token, _, rank = line.partition(" ")
        try:
            if int(rank) != number:
                raise ValueError
            ids[base64.b64decode(token, validate=True).decode("latin-1").translate(spellings)] = number
        except ValueError:
            problem = f"{path}, line {number + 1}: this is not a token in base64 and the rank {number}"
            raise InputError(f"{problem}. Download the file again.") from None
    try:
        added = {str(each["content"]): int(id) for id, each in config.get("added_tokens_decoder", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path.with_name('tokenizer_config.json')} has a damaged added_tokens_decoder.") from None
    if not all(0 <= id < 1 << 31 for id in added.values()):
        raise InputError(f"{path.with_name('tokenizer_config.json')} has an added token whose id is out of range.")
    model = byte_pairs.byte_level(ids | added, byte_pairs.merges_from(ids), KIMI, path)
    byte_pairs.add_whole_tokens(model, ((token, token not in ("<think>", "</think>")) for token in added))
    return model


def _template(folder: Path, config: dict[str, Any], name: str) -> str | None:
    file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
    if file.exists():
        return read_text(file, MAX_TEMPLATE_BYTES)
    given = config.get("chat_template")
    if isinstance(given, list):
        named = {
            each.get("name"): each.get("template")
            for each in given
            if isinstance(each, dict) and isinstance(each.get("name"), str)
        }
    else:
        named = {"default": given}
    template = named.get(name)
    return template if isinstance(template, str) else None
