"""A model's tokenizer, whichever kind of checkpoint it came from.

An added token is matched whole, before any merging. A control token is an added token that marks structure, such as
the start of a turn, and that text from a user must not be able to spell.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import tokenizers

from numoe.errors import InputError

MAX_TEXT_CHARACTERS = 4 << 20
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # This is how SentencePiece spells a space.

# This noncharacter merges with nothing. Put before a text, it takes the space that SentencePiece would add there.
_SPACE_TAKER = "\U0010ffff"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    """What a checkpoint says about text."""

    model: tokenizers.Tokenizer | None = None  # This is None if the checkpoint has no tokenizer.
    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    stop_tokens: frozenset[int] = field(default_factory=frozenset)
    chat_template: str | None = None
    tool_template: str | None = None  # Some models have a second template, for conversations with tools.
    sampling: Mapping[str, float] = field(default_factory=dict)  # The makers' advice, under the API's names.
    pooling: str | None = None  # A model that was made to embed or to rerank says how.
    embedded_ending: tuple[int, ...] = ()  # These tokens follow a text that is embedded.
    rerank_template: str | None = None


@cache
def byte_of_character() -> Mapping[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    table = {chr(byte): byte for byte in printable}
    unprintable = sorted(set(range(256)).difference(printable))
    for index, byte in enumerate(unprintable):
        table[chr(0x100 + index)] = byte
    return table


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        model = vocabulary.model
        self._model = model

        self._added = model.get_added_tokens_decoder() if model else {}
        self._control_ids: dict[str, int] = {}
        ordinary_added = []
        for token_id, token in self._added.items():
            if not token.special:
                ordinary_added.append(token.content)
            elif token.content:
                self._control_ids[token.content] = token_id
        self.control_pattern = _pattern_of(self._control_ids)
        self._ordinary_added_pattern = _pattern_of(ordinary_added)

        self._is_byte_level = False
        self.adds_space = False  # SentencePiece puts a space before a text, and may put one after each control token.
        self._adds_space_only_at_start = False
        self._space_taker = ""
        self._space_taker_tokens = 0
        if not model:
            return

        model.encode_special_tokens = True  # `encode` finds the control tokens itself.
        model.no_truncation()
        model.no_padding()
        self._is_byte_level = "ByteLevel" in repr(model.decoder)
        self.adds_space = self.bytes_of(self.encode_plain("a"), show_control=True) == b" a"
        if self.adds_space:
            self._adds_space_only_at_start = "prepend_scheme=first" in repr(model.pre_tokenizer)
            self._space_taker = _SPACE_TAKER
            self._space_taker_tokens = len(self.encode_plain(_SPACE_TAKER))

    def encode(self, text: str, shield: str = "") -> list[int]:
        """Encodes a whole text, in which control tokens are spelled out.

        `shield` is a character that breaks up whatever must not become a control token. It is dropped.
        """
        _check_length(text)
        spans, controls = self._split_at_controls(text)
        spans = [span.replace(shield, "") for span in spans]
        for index, control in enumerate(controls):
            if self._added[control].lstrip:
                spans[index] = spans[index].rstrip()
            if self._added[control].rstrip:
                spans[index + 1] = spans[index + 1].lstrip()

        if self._adds_space_only_at_start:
            encoded_spans = self._encode_each(spans[:1]) + self._encode_each_without_space(spans[1:])
        else:
            encoded_spans = self._encode_each(spans)
        return _interleave(encoded_spans, controls)

    def shielded(self, text: str, shield: str) -> str:
        """Puts the shield between the letters of each control token in the text, so that `encode` finds none."""
        return self.control_pattern.sub(lambda control: shield.join(control[0]), text)

    def encode_plain(self, text: str) -> list[int]:
        """Encodes a whole text, of which nothing becomes a control token."""
        _check_length(text)
        return self._encode_each([text])[0]

    def encode_inner(self, text: str) -> list[int]:
        """Like `encode_plain`, for the middle of a text. It adds no space, at the start or after an added token."""
        _check_length(text)
        ids = []
        for span_ids in self._encode_each_without_space(self._ordinary_added_pattern.split(text)):
            ids.extend(span_ids)
        return ids

    def encode_markup(self, text: str) -> list[int]:
        """Encodes the middle of a text, in which control tokens are spelled out."""
        spans, controls = self._split_at_controls(text)
        return _interleave([self.encode_inner(span) for span in spans], controls)

    def controls_in(self, text: str) -> set[int]:
        return {self._control_ids[spelling] for spelling in self.control_pattern.findall(text)}

    def with_bos(self, ids: list[int]) -> list[int]:
        """Puts BOS first if the model wants it, unless it is there already."""
        bos = self.vocabulary.bos
        if not self.vocabulary.adds_bos or bos is None or ids[:1] == [bos]:
            return ids
        return [bos, *ids]

    def spelling(self, token: int | None) -> str:
        """Returns the token as the vocabulary writes it, or "" if there is no such token."""
        if not self._model or token is None:
            return ""
        return self._model.id_to_token(token) or ""

    def token_of(self, spelling: str) -> int | None:
        return self._model.token_to_id(spelling) if self._model else None

    def bytes_of(self, tokens: Iterable[int], show_control: bool) -> bytes:
        return b"".join(self._token_bytes(token, show_control) for token in tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes a whole text, and so drops the space that `encode` puts before it."""
        starts_with_bos = len(tokens) > 0 and tokens[0] == self.vocabulary.bos
        body_start = 1 if starts_with_bos else 0
        head = self.bytes_of(tokens[:body_start], show_control=True)
        body = self.bytes_of(tokens[body_start:], show_control=True)
        if self.adds_space and not (starts_with_bos and self._adds_space_only_at_start):
            body = body.removeprefix(b" ")
        return (head + body).decode(errors="replace")

    def _split_at_controls(self, text: str) -> tuple[list[str], list[int]]:
        """Returns the spans around the control tokens, and the ids of those tokens. There is one more span."""
        alternating = self.control_pattern.split(text)
        controls = [self._control_ids[spelling] for spelling in alternating[1::2]]
        return alternating[::2], controls

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        if self._model is None:
            raise InputError("This model has no tokenizer, so it takes only token_ids.")
        # Unlike the library's `encode`, its batch call lets other threads run.
        return [encoding.ids for encoding in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_each_without_space(self, texts: list[str]) -> list[list[int]]:
        encoded = self._encode_each([self._space_taker + text for text in texts])
        return [ids[self._space_taker_tokens :] for ids in encoded]

    def _token_bytes(self, token: int, show_control: bool) -> bytes:
        added = self._added.get(token)
        if added is not None:
            if added.special and not show_control:
                return b""
            return str(added.content).encode()

        spelling = self.spelling(token)
        if self._is_byte_level:
            return _decode_byte_level(spelling)
        byte_token = _BYTE_TOKEN.fullmatch(spelling)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        return spelling.replace(SPACE, " ").encode()


def _check_length(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}.")


def _pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """The pattern finds the longest spelling at a position. It has one group, so `split` keeps what it finds."""
    longest_first = sorted((spelling for spelling in spellings if spelling), key=len, reverse=True)
    if not longest_first:
        return re.compile("((?!))")  # This matches nowhere.
    alternatives = "|".join(re.escape(spelling) for spelling in longest_first)
    return re.compile(f"({alternatives})")


def _interleave(encoded_spans: list[list[int]], controls: list[int]) -> list[int]:
    ids = encoded_spans[0]
    for control, span_ids in zip(controls, encoded_spans[1:], strict=True):
        ids.append(control)
        ids.extend(span_ids)
    return ids


def _decode_byte_level(spelling: str) -> bytes:
    table = byte_of_character()
    data = bytearray()
    for character in spelling:
        if character in table:
            data.append(table[character])
        else:
            data += character.encode()
    return bytes(data)
