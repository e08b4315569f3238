"""Holds an answer to a JSON Schema, or to calls of some tools, with llguidance."""

import threading
from copy import copy

import llguidance

from numoe.errors import InputError
from numoe.plan import mask_bytes
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import Syntax, Tools
from numoe_orchestrator.text.tool_calls.formats import THINKING, THOUGHT, Format
from numoe_orchestrator.text.tool_calls.lark import Lark, Schema


def _reason(matcher: llguidance.LLMatcher) -> str:
    lines = matcher.get_error().strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else "it matches nothing"


class Guide:
    """A `Constraint`. The model may first think freely, if it is one that does."""

    def __init__(self, matcher: llguidance.LLMatcher, grammars: "Grammars", is_thinking: bool, may_think: bool) -> None:
        self._matcher, self._grammars, self._is_thinking = matcher, grammars, is_thinking and bool(grammars.thinking)
        self._may_think = may_think
        self.mask = self._next_mask()

    def copy(self) -> "Guide":
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)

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
        self,
        schema: Schema | None,
        tools: Tools,
        form: Format,
        is_single: bool,
        is_thinking: bool,
        continues: bool = False,
    ) -> Guide:
        """For text that matches the schema, or calls of the tools. It can take seconds."""
        lark = Lark(self._tokenizer)
        options = (
            [] if schema is None else [f"{'' if continues else lark.markup(form.answer_start)} {lark.json(schema)}"]
        )
        if tools:
            call = lark.rule(" | ".join(form.syntax.rule(lark, name, each) for name, each in tools.items()))
            more = "" if is_single or form.between is None else f"({lark.markup(form.between)} {call})*"
            leave = lark.markup(form.thought[1]) if form.thought and continues else ""
            options.append(f"{leave} {lark.markup(form.before)} {call} {more} {lark.markup(form.after)}")
        start = f"({' | '.join(options)})"
        if form.thought and not continues:
            start = f"({lark.markup(form.thought[0])} {lark.text_until(form.thought[1])})? {start}"
        return Guide(self._matcher(lark.grammar(start)), self, is_thinking, may_think=not is_thinking)

    def argument_guide(self, syntax: Syntax, schema: Schema) -> Guide:
        """For what follows a tool's name in a call."""
        lark = Lark(self._tokenizer)
        return Guide(self._matcher(lark.grammar(syntax.rest_rule(lark, schema))), self, False, may_think=False)

    def _matcher(self, lark_text: str) -> llguidance.LLMatcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark_text)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._trie(), grammar, log_level=0, limits=limits)

    def _trie(self) -> llguidance.LLTokenizer:
        with self._turn:
            if not self._tries:
                if not self._stops:
                    raise InputError("This model has no end-of-text token, so it cannot be held to a schema.")
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self.size, self._stops))
                self._tries.append(llguidance.LLTokenizer(wrapper, eos_token=self._stops))
        return self._tries[0]


class _Vocabulary:
    """As llguidance wants to see one."""

    def __init__(self, tokenizer: Tokenizer, size: int, stops: list[int]) -> None:
        self.eos_token_id, self.bos_token_id, self._tokenizer = stops[0], None, tokenizer
        texts = [b"" if token in stops else tokenizer.bytes_of([token], show_control=False) for token in range(size)]
        self.tokens = [text or f"<[{token}]>".encode() for token, text in enumerate(texts)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_inner(text.decode(errors="replace"))
