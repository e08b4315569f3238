"""Finds the tokens that are DRY's sequence breakers."""

from functools import cached_property, lru_cache

from numoe_orchestrator.text.grammar.constraint import mask_of
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

_KEPT_MASKS = 16


class Breakers:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self.mask_for = lru_cache(_KEPT_MASKS)(self._make_mask)

    def _make_mask(self, texts: tuple[str, ...]) -> bytes:
        """A breaker that no single token holds is represented by its last token."""
        tokens = []
        for text in filter(None, texts):
            spelled = text.encode()
            holders = [token for token, token_text in enumerate(self._token_texts) if spelled in token_text]
            if not holders and self._tokenizer.vocabulary.model:
                holders = self._tokenizer.encode_inner(text)[-1:]
            tokens += holders
        return mask_of((token for token in tokens if token < self._vocabulary), self._vocabulary)

    @cached_property
    def _token_texts(self) -> list[bytes]:
        return [self._tokenizer.bytes_of([token], show_control=True) for token in range(self._vocabulary)]
