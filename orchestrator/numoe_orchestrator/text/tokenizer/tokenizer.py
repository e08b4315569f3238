"""A model's tokenizer, whichever kind of checkpoint it came from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import tokenizers

from numoe.errors import InputError

MAX_TEXT_CHARACTERS = 4 << 20
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it

_LEAD = "\U0010ffff"  # A noncharacter, which merges with nothing. Text after it gets no space of its own.


@dataclass(frozen=True)
class Vocabulary:
    """What a checkpoint says about text."""

    model: tokenizers.Tokenizer | None = None  # None if the checkpoint has no tokenizer
    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    stop_tokens: frozenset[int] = field(default_factory=frozenset)
    chat_template: str | None = None
    tool_template: str | None = None  # Some models have a second one, for conversations with tools.
    sampling: Mapping[str, float] = field(default_factory=dict)  # as its makers recommend, by the API's names


@cache
def byte_of_character() -> Mapping[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


def _limited(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}.")
    return text


def _pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._model = model = vocabulary.model
        self._added = model.get_added_tokens_decoder() if model else {}
        self._control = {token.content: id for id, token in self._added.items() if token.special and token.content}
        self.control_pattern = _pattern_of(self._control)
        self._whole_pattern = _pattern_of(token.content for token in self._added.values() if not token.special)
        self._is_byte_level = bool(model) and "ByteLevel" in repr(model and model.decoder)
        if model:
            model.encode_special_tokens = True  # `encode` finds control tokens itself.
            model.no_truncation()
            model.no_padding()
        # SentencePiece puts a space before a text, and may put one after each control token.
        self.adds_space = bool(model) and self.bytes_of(self.encode_plain("a"), show_control=True) == b" a"
        self._lead_tokens = len(self.encode_plain(_LEAD)) if self.adds_space else 0
        self._spaces_only_start = self.adds_space and "prepend_scheme=first" in repr(model and model.pre_tokenizer)

    def encode(self, text: str, shield: str = "") -> list[int]:
        """`shield` is a character that breaks up what must not become a control token. It is dropped."""
        pieces = self.control_pattern.split(_limited(text))
        texts, controls = [piece.replace(shield, "") for piece in pieces[::2]], [self._control[c] for c in pieces[1::2]]
        for index, control in enumerate(controls):
            texts[index] = texts[index].rstrip() if self._added[control].lstrip else texts[index]
            texts[index + 1] = texts[index + 1].lstrip() if self._added[control].rstrip else texts[index + 1]
        if self._spaces_only_start:
            ids, *others = self._encode_all(texts[:1]) + self._encode_inner(texts[1:])
        else:
            ids, *others = self._encode_all(texts)
        for control, plain in zip(controls, others, strict=True):
            ids += [control, *plain]
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Nothing becomes a control token."""
        return self._encode_all([_limited(text)])[0]

    def encode_inner(self, text: str) -> list[int]:
        """The same, for the middle of a text: it gains no space, at its start or after an added token."""
        return [id for ids in self._encode_inner(self._whole_pattern.split(_limited(text))) for id in ids]

    def encode_markup(self, text: str) -> list[int]:
        """For the middle of a text, in which control tokens are spelled out."""
        pieces = self.control_pattern.split(text)
        return [
            id
            for i, piece in enumerate(pieces)
            for id in ([self._control[piece]] if i % 2 else self.encode_inner(piece))
        ]

    def controls_in(self, text: str) -> set[int]:
        return {self._control[spelling] for spelling in self.control_pattern.findall(text)}

    def _encode_inner(self, texts: list[str]) -> list[list[int]]:
        return [ids[self._lead_tokens :] for ids in self._encode_all([_LEAD * self.adds_space + t for t in texts])]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._model is None:
            raise InputError("This model has no tokenizer, so it takes only token_ids.")
        # Unlike `encode`, the batch call lets other threads run.
        return [encoding.ids for encoding in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Starts with BOS if the model wants one, and never with two."""
        bos = self.vocabulary.bos
        return [bos, *ids] if self.vocabulary.adds_bos and bos is not None and ids[:1] != [bos] else ids

    def spelling(self, token: int | None) -> str:
        return (self._model.id_to_token(token) if self._model and token is not None else None) or ""

    def token_of(self, spelling: str) -> int | None:
        return self._model.token_to_id(spelling) if self._model else None

    def bytes_of(self, tokens: Iterable[int], show_control: bool) -> bytes:
        return b"".join(self._piece(token, show_control) for token in tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        """Of a whole text, so without the space that `encode` puts before one."""
        start = int(len(tokens) > 0 and tokens[0] == self.vocabulary.bos)
        head, rest = (self.bytes_of(part, show_control=True) for part in (tokens[:start], tokens[start:]))
        has_space = self.adds_space and not (start and self._spaces_only_start)
        return (head + rest.removeprefix(b" " * has_space)).decode(errors="replace")

    def _piece(self, token: int, show_control: bool) -> bytes:
        if added := self._added.get(token):
            return str(added.content).encode() if show_control or not added.special else b""
        spelling = self.spelling(token)
        if self._is_byte_level:
            table = byte_of_character()
            return b"".join(bytes([table[c]]) if c in table else c.encode() for c in spelling)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace(SPACE, " ").encode()
