"""A GGUF file's tokenizer, chat template and sampling. The ids are those that llama.cpp gives."""

from pathlib import Path

import tokenizers

from numoe.checkpoint.gguf_file import Array, read_header
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import unsupported
from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer import byte_pairs
from numoe_orchestrator.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from numoe_orchestrator.text.tokenizer.tokenizer import Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SENTENCE_PIECE_IDS = {"bos": 1, "eos": 2}  # where the file does not say
_SAMPLING = {name: name for name in ("top_k", "top_p", "min_p")}
_SAMPLING |= {"temperature": "temp", "repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"}


def read_gguf(path: Path) -> Vocabulary:
    metadata = read_header(path, with_tensors=False).metadata
    keys = Settings(metadata, path, "tokenizer.ggml.")
    kind = keys.get("model", str, "none")
    if kind not in ("gpt2", "llama", "none", "no_vocab"):
        raise unsupported(path, f"the tokenizer {kind!r}")
    model, adds_bos = _model(keys, path, kind) if kind in ("gpt2", "llama") else (None, False)

    named = {name: keys.optional(f"{name}_token_id", int) for name in ("bos", "eos", "eot", "eom")}
    ids = (_SENTENCE_PIECE_IDS if kind == "llama" else {}) | {name: id for name, id in named.items() if id is not None}
    size = model.get_vocab_size() if model else 0
    bos, eos = (ids[name] if 0 <= ids.get(name, -1) < size else None for name in ("bos", "eos"))
    listed = keys.optional("eos_token_ids", Array)
    ends = (eos, ids.get("eot"), ids.get("eom"), *(listed.numbers() if listed else ()))
    stop_tokens = frozenset(id for id in ends if type(id) is int)
    templates = Settings(metadata, path, "tokenizer.chat_template")
    template = templates.optional("", str) or templates.optional(".default", str)
    tool_template = templates.optional(".tool_use", str)
    advice = Settings(metadata, path, "general.sampling.")
    sampling = {name: value for name, key in _SAMPLING.items() if (value := advice.optional(key, float)) is not None}
    return Vocabulary(
        model, bos, eos, keys.get("add_bos_token", bool, adds_bos), stop_tokens, template, tool_template, sampling
    )


def _model(keys: Settings, path: Path, kind: str) -> tuple[tokenizers.Tokenizer, bool]:
    """And whether such vocabularies start a text with BOS."""
    tokens, types = keys.get("tokens", Array).strings(), keys.optional("token_type", Array)
    kinds = dict(zip(tokens, types.numbers() if types else (), strict=False))
    ids = {token: id for id, token in enumerate(tokens)}
    if kind == "llama":
        if len(scores := keys.get("scores", Array).numbers()) != len(tokens):
            raise InputError(f"{path} has a damaged tokenizer: {len(tokens)} tokens, but {len(scores)} scores.")
        ranks = {token: -scores[id] for token, id in ids.items() if kinds.get(token, _NORMAL) == _NORMAL}
        adds_space = keys.get("add_space_prefix", bool, True)
        model, adds_bos = byte_pairs.sentence_piece(ids, byte_pairs.merges_from(ranks), adds_space, path), True
    else:
        if (name := keys.get("pre", str)) not in PRE_TOKENIZERS:
            raise unsupported(path, f"the pre-tokenizer {name!r}")
        merges, pre = keys.optional("merges", Array), PRE_TOKENIZERS[name]
        pairs = [tuple(merge.split(" ")) for merge in merges.strings()] if merges else []
        model, adds_bos = byte_pairs.byte_level(ids, pairs, pre, path), pre.adds_bos
    whole = (_UNKNOWN, _CONTROL, _USER_DEFINED)
    byte_pairs.add_whole_tokens(model, ((token, own != _USER_DEFINED) for token, own in kinds.items() if own in whole))
    return model, adds_bos
