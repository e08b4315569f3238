"""Reads a GGUF file's tokenizer, chat templates and advice on sampling. The ids are those that llama.cpp gives."""

from pathlib import Path

import tokenizers

from numoe.checkpoint.changes import Changes
from numoe.checkpoint.gguf_file import Array, read_header
from numoe.checkpoint.settings import Settings, unsupported
from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer import byte_pairs
from numoe_orchestrator.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from numoe_orchestrator.text.tokenizer.tokenizer import Vocabulary

# These are values of tokenizer.ggml.model.
_BYTE_LEVEL = "gpt2"
_SENTENCE_PIECE = "llama"
_GEMMA4 = "gemma4"
_NO_TOKENIZER = ("none", "no_vocab")

# These are values of tokenizer.ggml.token_type.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4

_POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_SENTENCE_PIECE_DEFAULT_IDS = {"bos": 1, "eos": 2}

# This maps the API's names to the keys under general.sampling.
_SAMPLING_KEYS = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def read_gguf(path: Path, changes: Changes) -> Vocabulary:
    metadata = read_header(path, with_tensors=False).metadata | changes.metadata
    keys = Settings(metadata, path, "tokenizer.ggml.")
    kind = _kind(keys)
    model = None
    adds_bos_by_default = False
    if kind in (_BYTE_LEVEL, _SENTENCE_PIECE, _GEMMA4):
        model, adds_bos_by_default = _read_model(keys, path, kind)
    elif kind not in _NO_TOKENIZER:
        raise unsupported(path, f"the tokenizer {kind!r}")

    special_ids = _special_ids(keys, kind)
    size = model.get_vocab_size() if model else 0
    bos = _if_in_vocabulary(special_ids.get("bos"), size)
    eos = _if_in_vocabulary(special_ids.get("eos"), size)

    ends: list[object] = [eos, special_ids.get("eot"), special_ids.get("eom")]
    listed_ends = keys.optional("eos_token_ids", Array)
    if listed_ends:
        ends.extend(listed_ends.numbers())

    # Gemma 4 needs its BOS, so llama.cpp adds it whatever the file says.
    adds_bos = kind == _GEMMA4 or keys.get("add_bos_token", bool, adds_bos_by_default)
    templates = Settings(metadata, path, "tokenizer.chat_template")
    model_keys = Settings(metadata, path, f"{metadata.get('general.architecture')}.")
    return Vocabulary(
        model=model,
        bos=bos,
        eos=eos,
        stop_tokens=frozenset(token for token in ends if type(token) is int),
        chat_template=templates.optional("", str) or templates.optional(".default", str),
        tool_template=templates.optional(".tool_use", str),
        sampling=_recommended_sampling(Settings(metadata, path, "general.sampling.")),
        adds_bos=adds_bos,
        pooling=_POOLINGS.get(model_keys.get("pooling_type", int, 0)),
        embedded_ending=(eos,) if keys.get("add_eos_token", bool, False) and eos is not None else (),
        rerank_template=templates.optional(".rerank", str),
    )


def _kind(keys: Settings) -> str:
    """A file may name Gemma 4's method as the pre-tokenizer of a BPE model."""
    kind = keys.get("model", str, "none")
    if kind == _BYTE_LEVEL and keys.optional("pre", str) == _GEMMA4:
        return _GEMMA4
    return kind


def _special_ids(keys: Settings, kind: str) -> dict[str, int]:
    ids = dict(_SENTENCE_PIECE_DEFAULT_IDS) if kind == _SENTENCE_PIECE else {}
    for name in ("bos", "eos", "eot", "eom"):
        token_id = keys.optional(f"{name}_token_id", int)
        if token_id is not None:
            ids[name] = token_id
    return ids


def _if_in_vocabulary(token_id: int | None, size: int) -> int | None:
    return token_id if token_id is not None and 0 <= token_id < size else None


def _recommended_sampling(keys: Settings) -> dict[str, float]:
    sampling = {}
    for name, key in _SAMPLING_KEYS.items():
        value = keys.optional(key, float)
        if value is not None:
            sampling[name] = value
    return sampling


def _read_model(keys: Settings, path: Path, kind: str) -> tuple[tokenizers.Tokenizer, bool]:
    """Returns the model, and whether vocabularies of its kind start a text with BOS."""
    tokens = keys.get("tokens", Array).strings()
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    listed_types = keys.optional("token_type", Array)
    type_of_token = dict(zip(tokens, listed_types.numbers(), strict=False)) if listed_types else {}

    if kind == _SENTENCE_PIECE:
        scores = keys.get("scores", Array).numbers()
        if len(scores) != len(tokens):
            raise InputError(f"{path} has a damaged tokenizer: {len(tokens)} tokens, but {len(scores)} scores.")
        ranks = {}
        for token, token_id in ids.items():
            if type_of_token.get(token, _NORMAL) == _NORMAL:
                ranks[token] = -scores[token_id]
        adds_space = keys.get("add_space_prefix", bool, True)
        model = byte_pairs.sentence_piece(ids, byte_pairs.merges_from(ranks), adds_space, path)
        adds_bos = True
    elif kind == _GEMMA4:
        model = byte_pairs.by_lines(ids, _listed_merges(keys), path)
        adds_bos = True
    else:
        pre_tokenizer = _pre_tokenizer(keys, path)
        model = byte_pairs.byte_level(ids, _listed_merges(keys), pre_tokenizer, path)
        adds_bos = pre_tokenizer.adds_bos

    whole_tokens = []
    for token, token_type in type_of_token.items():
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            is_control = token_type != _USER_DEFINED
            whole_tokens.append((token, is_control))
    byte_pairs.add_whole_tokens(model, whole_tokens)
    return model, adds_bos


def _pre_tokenizer(keys: Settings, path: Path) -> PreTokenizer:
    name = keys.get("pre", str)
    if name not in PRE_TOKENIZERS:
        raise unsupported(path, f"the pre-tokenizer {name!r}")
    return PRE_TOKENIZERS[name]


def _listed_merges(keys: Settings) -> byte_pairs.Merges:
    merges = keys.optional("merges", Array)
    if not merges:
        return []
    return [tuple(merge.split(" ")) for merge in merges.strings()]
