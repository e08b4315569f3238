"""Holds an answer to a JSON Schema, or to calls of some tools, with llguidance."""

import json
import threading
from collections.abc import Mapping
from copy import copy
from typing import Any

import llguidance

from numoe.errors import InputError
from numoe.plan import mask_bytes
from numoe_orchestrator.text.calls import THINKING, THOUGHT, CallFormat
from numoe_orchestrator.text.tokenizer import Tokenizer

Schema = Mapping[str, Any]

# Fixed spacing: given the choice, a small model can write spaces for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _reason(matcher: llguidance.LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else "it matches nothing"


class Guide:
    """A `Constraint`. The model may first think freely, if it is one that does."""

    def __init__(self, matcher: llguidance.LLMatcher, grammars: "Grammars", is_thinking: bool) -> None:
        self._matcher, self._grammars, self._is_thinking = matcher, grammars, is_thinking and bool(grammars.thinking)
        self._may_think = not is_thinking
        self.mask = self._next_mask()

    def copy(self) -> "Guide":
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def take(self, token: int) -> bool:
        thinking, may_think, self._may_think = self._grammars.thinking, self._may_think, False
        if thinking and (self._is_thinking or (may_think and token == thinking[0])):
            self._is_thinking = token != thinking[1]
        else:
            self._matcher.consume_token(token)
        if self._matcher.is_stopped() and not self._matcher.is_error():
            return False
        self.mask = self._next_mask()
        return True

    def _next_mask(self) -> bytes:
        grammars = self._grammars
        if self._is_thinking:
            return grammars.thinking_mask
        mask = bytearray(self._matcher.compute_bitmask()[: mask_bytes(grammars.size)])
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be followed: {_reason(self._matcher)}.")
        if self._may_think and grammars.thinking:
            mask[grammars.thinking[0] // 8] |= 1 << grammars.thinking[0] % 8
        return bytes(mask)


class Grammars:
    """`size` is that of the model's vocabulary, which may have tokens that the tokenizer lacks."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size, self._tokenizer = size, tokenizer
        self._stops = sorted(token for token in tokenizer.vocabulary.stop_tokens if token < size)
        self._turn, self._tries = threading.Lock(), list[llguidance.LLTokenizer]()
        markers = [tokenizer.token_of(marker) for marker in (THINKING, THOUGHT)]
        self.thinking = [token for token in markers if token is not None] if None not in markers else []
        everything = (1 << 8 * mask_bytes(size)) - 1
        self.thinking_mask = (everything - sum(1 << stop for stop in self._stops)).to_bytes(mask_bytes(size), "little")

    def guide(
        self, schema: Schema | None, tools: Mapping[str, Schema], form: CallFormat, is_single: bool, is_thinking: bool
    ) -> Guide:
        """For text that matches the schema, or calls of the tools. It can take seconds."""
        rules = [f"start: {' | '.join(['answer'] * (schema is not None) + ['calls'] * bool(tools))}"]
        rules += [f"answer: {_json(schema)}"] if schema is not None else []
        if tools:
            more = "" if is_single else f"({self._literal(form.between)} call)*"
            rules += [f"calls: {self._literal(form.marker + form.before)} call {more} {self._literal(form.after)}"]
            starts = (json.dumps(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ') for name in tools)
            rules += ["call: " + " | ".join(f'{start} tool{index} "}}"' for index, start in enumerate(starts))]
            rules += [f"tool{index}: {_json(each, lenient=True)}" for index, each in enumerate(tools.values())]
        grammar, limits = (
            llguidance.LLMatcher.grammar_from_lark("\n".join(rules)),
            llguidance.LLParserLimits(verbose_errors=False),
        )
        matcher = llguidance.LLMatcher(self._trie(), grammar, log_level=0, limits=limits)
        return Guide(matcher, self, is_thinking)

    def _literal(self, text: str) -> str:
        pieces = self._tokenizer.control_pattern.split(text)
        return " ".join(
            f"<[{self._tokenizer.token_of(p)}]>" if i % 2 else json.dumps(p) for i, p in enumerate(pieces) if p
        )

    def _trie(self) -> llguidance.LLTokenizer:
        with self._turn:
            if not self._tries:
                if not self._stops:
                    raise InputError("This model has no end-of-text token, so it cannot be held to a schema.")
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self.size, self._stops))
                self._tries.append(llguidance.LLTokenizer(wrapper, eos_token=self._stops))
        return self._tries[0]


def _json(schema: Schema, **options: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _STYLE | options})


class _Vocabulary:
    """As llguidance wants to see one."""

    def __init__(self, tokenizer: Tokenizer, size: int, stops: list[int]) -> None:
        self.eos_token_id, self.bos_token_id, self._tokenizer = stops[0], None, tokenizer
        texts = [b"" if token in stops else tokenizer.bytes_of([token], show_control=False) for token in range(size)]
        self.tokens = [text or f"<[{token}]>".encode() for token, text in enumerate(texts)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_plain(text.decode(errors="replace"))
