"""A model's tokenizer, whichever kind of checkpoint it came from."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

import tokenizers

from numoe.errors import InputError

MAX_TEXT_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class Vocabulary:
    """What a checkpoint says about text."""

    model: tokenizers.Tokenizer | None = None  # None if the checkpoint has no tokenizer
    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    stop_tokens: frozenset[int] = field(default_factory=frozenset)
    chat_template: str | None = None


@cache
def _byte_of_character() -> Mapping[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


def _limited(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}.")
    return text


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._model = model = vocabulary.model
        self._added = model.get_added_tokens_decoder() if model else {}
        self._control = {token.content: id for id, token in self._added.items() if token.special and token.content}
        spellings = sorted(self._control, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._is_byte_level = bool(model) and "ByteLevel" in repr(model and model.decoder)
        if model:
            model.encode_special_tokens = True  # `encode` finds control tokens itself.
            model.no_truncation()
            model.no_padding()

    def encode(self, text: str, shield: str = "") -> list[int]:
        """`shield` is a character that breaks up what must not become a control token. It is dropped."""
        pieces = self.control_pattern.split(_limited(text))
        ids: list[int] = []
        for index, plain in enumerate(self._encode_all([piece.replace(shield, "") for piece in pieces[::2]])):
            ids += [self._control[pieces[2 * index - 1]], *plain] if index else plain
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Nothing becomes a control token."""
        return self._encode_all([_limited(text)])[0]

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

    def _piece(self, token: int, show_control: bool) -> bytes:
        if added := self._added.get(token):
            return str(added.content).encode() if show_control or not added.special else b""
        spelling = self.spelling(token)
        if self._is_byte_level:
            table = _byte_of_character()
            return b"".join(bytes([table[c]]) if c in table else c.encode() for c in spelling)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
