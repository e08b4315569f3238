"""Builds the `tokenizers` library's BPE models from bare lists of tokens."""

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

MAX_MERGED_CHARACTERS = 1024  # Finding a token's merges takes time in the square of its length.

Merges = list[Any]  # Each merge is a pair of tokens. An earlier pair merges first.

# These are the shapes of <|im_start|>, of Gemma 4's <|turn> and <turn|>, and of the mark in DeepSeek's DSML tags.
_LOOKS_LIKE_CONTROL = re.compile(r"<([|\uff5c]).+\1>|<\|\w+>|<\w+\|>|\uff5cDSML\uff5c")


def merges_from(ranks: Mapping[str, float]) -> Merges:
    """Lists the merges of a vocabulary in which any two tokens merge if they spell a third. The lowest rank is first.

    Among equal ranks the leftmost pair in the text should merge first, a rule that the library lacks. Putting longer
    left halves first does the same to runs of spaces, which is where real vocabularies have equal ranks.
    """
    ranked_merges = []
    for token, rank in ranks.items():
        if len(token) > MAX_MERGED_CHARACTERS:
            continue
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                ranked_merges.append((rank, -cut, token[:cut], token[cut:]))
    ranked_merges.sort()
    return [(left, right) for _, _, left, right in ranked_merges]


def byte_level(ids: dict[str, int], merges: Merges, pre_tokenizer: PreTokenizer, path: Path) -> tokenizers.Tokenizer:
    model = _bpe_model(path, ids, merges, ignore_merges=pre_tokenizer.prefers_whole_words)
    word_cutters = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([*word_cutters, to_bytes])
    model.decoder = tokenizers.decoders.ByteLevel()
    return model


def sentence_piece(ids: dict[str, int], merges: Merges, adds_space: bool, path: Path) -> tokenizers.Tokenizer:
    unknown_token = "<unk>" if "<unk>" in ids else None
    model = _bpe_model(path, ids, merges, byte_fallback=True, unk_token=unknown_token)
    steps: list[normalizers.Normalizer] = []
    if adds_space:
        steps.append(normalizers.Prepend(SPACE))
    steps.append(normalizers.Replace(" ", SPACE))
    model.normalizer = normalizers.Sequence(steps)
    return model


def by_lines(ids: dict[str, int], merges: Merges, path: Path) -> tokenizers.Tokenizer:
    """Gemma 4 spells its tokens as SentencePiece does, but it adds no space, and no merge joins a line to its end."""
    model = sentence_piece(ids, merges, adds_space=False, path=path)
    model.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return model


def add_whole_tokens(model: tokenizers.Tokenizer, tokens: Iterable[tuple[str, bool]]) -> None:
    """Adds tokens that are matched before any merging. Each comes with whether its file calls it a control token."""
    added = []
    for token, is_control in tokens:
        added.append(AddedToken(token, special=is_control or looks_like_control(token), normalized=False))
    model.add_tokens(added)


def looks_like_control(token: str) -> bool:
    """DeepSeek's files call the tokens that start a turn ordinary, which would let a message forge a turn."""
    return _LOOKS_LIKE_CONTROL.fullmatch(token) is not None


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns the library's complaints into errors that name the file.

    A complaint is a bare Exception, or a panic, whose class cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        is_complaint = type(error) is Exception or type(error).__name__ == "PanicException"
        if not is_complaint:
            raise
        raise InputError(f"{path} has a damaged tokenizer: {error!s:.200}.") from None


def _bpe_model(path: Path, ids: dict[str, int], merges: Merges, **options: Any) -> tokenizers.Tokenizer:
    for pair in merges:
        if len(pair) != 2 or pair[0] + pair[1] not in ids:
            raise InputError(f"{path} has a damaged tokenizer: the merge {' '.join(pair)!r:.60} makes no token.")
    with blaming(path):
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
