"""Builds the `tokenizers` library's models from bare lists of tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.pre_tokenizers import PreTokenizer
from numoe_orchestrator.text.tokenizer.tokenizer import SPACE

MAX_MERGED_CHARACTERS = 1024  # Finding a token's merges takes the square of its length.

Merges = list[Any]  # pairs of tokens, the first to merge first

_LOOKS_LIKE_CONTROL = re.compile(r"<([|\uff5c]).+\1>")


def merges_from(ranks: Mapping[str, float]) -> Merges:
    """For vocabularies in which any two tokens merge that spell a third. The lowest rank goes first.

    Among equals the rule is leftmost first, which the library lacks. Longer left halves first does the same to
    runs of spaces, which is where real vocabularies have equals.
    """
    merges = [
        (rank, -cut, token[:cut], token[cut:])
        for token, rank in ranks.items()
        if len(token) <= MAX_MERGED_CHARACTERS
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [merge[2:] for merge in sorted(merges)]


def byte_level(ids: dict[str, int], merges: Merges, pre: PreTokenizer, path: Path) -> tokenizers.Tokenizer:
    model = _model(path, ids, merges, ignore_merges=pre.prefers_whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    model.decoder = tokenizers.decoders.ByteLevel()
    return model


def sentence_piece(ids: dict[str, int], merges: Merges, adds_space: bool, path: Path) -> tokenizers.Tokenizer:
    model = _model(path, ids, merges, byte_fallback=True, unk_token="<unk>" if "<unk>" in ids else None)
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    model.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return model


def add_whole_tokens(model: tokenizers.Tokenizer, tokens: Iterable[tuple[str, bool]]) -> None:
    """These are found before any merging. Each comes with whether its file calls it a control token."""
    model.add_tokens(
        [
            AddedToken(token, special=is_control or looks_like_control(token), normalized=False)
            for token, is_control in tokens
        ]
    )


def looks_like_control(token: str) -> bool:
    """DeepSeek's files call the tokens that start a turn ordinary, which would let a message forge one."""
    return bool(_LOOKS_LIKE_CONTROL.fullmatch(token))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The library's complaint about a file is a bare Exception, or a panic, whose class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{path} has a damaged tokenizer: {error!s:.200}.") from None


def _model(path: Path, ids: dict[str, int], merges: Merges, **options: Any) -> tokenizers.Tokenizer:
    if odd := next((pair for pair in merges if len(pair) != 2 or pair[0] + pair[1] not in ids), None):
        raise InputError(f"{path} has a damaged tokenizer: the merge {' '.join(odd)!r:.60} makes no token.")
    with blaming(path):
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
