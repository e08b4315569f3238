"""Reads the tokenizer and the chat templates of a Hugging Face folder."""

import base64
from pathlib import Path
from typing import Any

import tokenizers

from numoe.checkpoint.files import read_json
from numoe.checkpoint.settings import unsupported
from numoe.errors import InputError
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.text.tokenizer import byte_pairs
from numoe_orchestrator.text.tokenizer.pre_tokenizers import KIMI
from numoe_orchestrator.text.tokenizer.tokenizer import SPACE, Vocabulary, byte_of_character

MAX_TEMPLATE_BYTES = 1 << 20
MAX_TOKENIZER_BYTES = 256 << 20

TokenizerConfig = dict[str, Any]  # This is the content of tokenizer_config.json.

_POOLING_KEYS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
_ORDINARY_TIKTOKEN_ADDITIONS = ("<think>", "</think>")  # All other added tokens are control tokens.


def read_folder(folder: Path) -> Vocabulary:
    # Older models for images keep the template that knows images apart.
    config = _read_optional_json(folder / "tokenizer_config.json") | _read_optional_json(folder / "chat_template.json")
    model = None
    if (folder / "tokenizer.json").exists():
        model = _from_json(folder / "tokenizer.json", config)
    elif (folder / "tiktoken.model").exists():
        model = _from_tiktoken(folder / "tiktoken.model", config)

    bos = _token_id(model, config.get("bos_token"))
    eos = _token_id(model, config.get("eos_token"))
    return Vocabulary(
        model=model,
        bos=bos,
        eos=eos,
        stop_tokens=_stop_tokens(folder, eos),
        adds_bos=model is not None and model.encode("").ids[:1] == [bos],
        chat_template=_template(folder / "chat_template.jinja", config, "default"),
        tool_template=_template(folder / "additional_chat_templates/tool_use.jinja", config, "tool_use"),
        pooling=_pooling(folder),
        embedded_ending=_tokens_after_a_text(model) if model else (),
    )


def _pooling(folder: Path) -> str | None:
    """Reads the kind of pooling from the file in which sentence-transformers keeps it."""
    config = _read_optional_json(folder / "1_Pooling/config.json")
    for name, key in _POOLING_KEYS.items():
        if config.get(key) or config.get("pooling_mode") == name:
            return name
    return None


def _tokens_after_a_text(model: tokenizers.Tokenizer) -> tuple[int, ...]:
    encoded = model.encode("a")
    own_positions = [position for position, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
    return tuple(encoded.ids[own_positions[-1] + 1 :]) if own_positions else ()


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token_id(model: tokenizers.Tokenizer | None, token: Any) -> int | None:
    """The configuration gives a token as its spelling, or as an object that holds the spelling."""
    spelling = token.get("content") if isinstance(token, dict) else token
    if model and isinstance(spelling, str):
        return model.token_to_id(spelling)
    return None


def _stop_tokens(folder: Path, eos: int | None) -> frozenset[int]:
    candidates: list[Any] = [eos]
    for name in ("config.json", "generation_config.json"):
        named = _read_optional_json(folder / name).get("eos_token_id")
        if isinstance(named, list):
            candidates.extend(named)
        else:
            candidates.append(named)
    return frozenset(token for token in candidates if type(token) is int)


def _from_json(path: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    text = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        with byte_pairs.blaming(path):
            model = tokenizers.Tokenizer.from_str(text)
    except InputError:
        read_json(path)  # This raises a clearer error if the file is not JSON.
        raise
    _check_unknown_token(model, path)
    model.no_padding()
    model.no_truncation()

    added = model.get_added_tokens_decoder().values()
    model.add_special_tokens([token for token in added if byte_pairs.looks_like_control(token.content)])

    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and _has_byte_fallback(model):
        # For this class, transformers goes by the configuration and not by what tokenizer.json says about spaces.
        model.normalizer = tokenizers.normalizers.Sequence([])
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, _prepend_scheme(config), split=False)
    return model


def _prepend_scheme(config: TokenizerConfig) -> str:
    if config.get("add_prefix_space") is False:
        return "never"
    return "always" if config.get("legacy") else "first"


def _has_byte_fallback(model: tokenizers.Tokenizer) -> bool:
    return bool(getattr(model.model, "byte_fallback", False))


def _check_unknown_token(model: tokenizers.Tokenizer, path: Path) -> None:
    """The library would miss the token only when some text needs it. No text does if every byte has a token."""
    unknown = getattr(model.model, "unk_token", None)
    if unknown is None or model.model.token_to_id(unknown) is not None:
        return
    if not _covers_every_byte(model):
        raise InputError(f"{path} has a damaged tokenizer: its unk_token, {unknown!r:.60}, is not in its vocabulary.")


def _covers_every_byte(model: tokenizers.Tokenizer) -> bool:
    if _has_byte_fallback(model):
        spellings = [f"<0x{byte:02X}>" for byte in range(256)]
    elif "ByteLevel" in repr(model.pre_tokenizer):
        spellings = list(byte_of_character())
    else:
        return False
    return all(model.model.token_to_id(spelling) is not None for spelling in spellings)


def _from_tiktoken(path: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """Only the model's own code says how to cut words, so the tokenizer's class must be one that we know."""
    tokenizer_class = config.get("tokenizer_class")
    if tokenizer_class != "TikTokenTokenizer":
        raise unsupported(path, f"the tokenizer class {tokenizer_class!r:.60}")
    ranks = _read_tiktoken_ranks(path)
    added = _added_tokens(config, path.with_name("tokenizer_config.json"))
    model = byte_pairs.byte_level(ranks | added, byte_pairs.merges_from(ranks), KIMI, path)
    byte_pairs.add_whole_tokens(model, [(token, token not in _ORDINARY_TIKTOKEN_ADDITIONS) for token in added])
    return model


def _read_tiktoken_ranks(path: Path) -> dict[str, int]:
    """Each line has a token in base64 and its rank, which counts the lines from 0 and is also the token's id."""
    character_of_byte = {byte: character for character, byte in byte_of_character().items()}
    ranks = {}
    for rank, line in enumerate(read_text(path, MAX_TOKENIZER_BYTES).splitlines()):
        token = _parse_tiktoken_line(line, rank)
        if token is None:
            raise InputError(
                f"{path}, line {rank + 1}: this is not a token in base64 and the rank {rank}. Download the file again."
            )
        spelling = token.decode("latin-1").translate(character_of_byte)
        ranks[spelling] = rank
    return ranks


def _parse_tiktoken_line(line: str, expected_rank: int) -> bytes | None:
    encoded, _, rank = line.partition(" ")
    try:
        if int(rank) != expected_rank:
            return None
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        return None


def _added_tokens(config: TokenizerConfig, config_path: Path) -> dict[str, int]:
    ids = {}
    try:
        for token_id, token in config.get("added_tokens_decoder", {}).items():
            ids[str(token["content"])] = int(token_id)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{config_path} has a damaged added_tokens_decoder.") from None
    if not all(0 <= token_id < 1 << 31 for token_id in ids.values()):
        raise InputError(f"{config_path} has an added token whose id is out of range.")
    return ids


def _template(file: Path, config: TokenizerConfig, name: str) -> str | None:
    """A template's own file comes first. The configuration has either the default template, or a list of named ones."""
    if file.exists():
        return read_text(file, MAX_TEMPLATE_BYTES)
    configured = config.get("chat_template")
    template = None
    if isinstance(configured, list):
        for entry in configured:
            if isinstance(entry, dict) and entry.get("name") == name:
                template = entry.get("template")
    elif name == "default":
        template = configured
    return template if isinstance(template, str) else None
