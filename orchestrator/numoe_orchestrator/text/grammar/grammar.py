"""Holds a reply to a JSON Schema, to a grammar in GBNF, or to calls of some tools, with llguidance."""

import copy
import threading
from typing import NamedTuple, Self

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from numoe.errors import InputError
from numoe.limits import mask_bytes
from numoe_orchestrator.text.grammar.constraint import mask_allowing_all_but, mask_allows, mask_also_allowing
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import Syntax, Tools
from numoe_orchestrator.text.tool_calls.formats import Format, ReasoningTags
from numoe_orchestrator.text.tool_calls.lark import Lark, Schema
from numoe_orchestrator.text.tool_calls.splitter import Begun


class SchemaAnswer(NamedTuple):
    schema: Schema
    is_lenient: bool = False  # Keywords that cannot be enforced pass.


Answer = SchemaAnswer | str  # A text is a grammar in GBNF.


class _ThinkTokens(NamedTuple):
    """The tokens around a model's reasoning."""

    start: int
    end: int
    mask_between: bytes  # This allows every token that does not end the turn.


class Guide:
    """A `Constraint` that follows a grammar. With `think_tokens`, the model may reason freely before the grammar."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        vocabulary_size: int,
        think_tokens: _ThinkTokens | None = None,
        is_thinking: bool = False,
    ) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes(vocabulary_size)
        self._think_tokens = think_tokens
        self._is_thinking = is_thinking and think_tokens is not None
        self._is_first_token = True  # Reasoning may start only here.
        self.mask = self._next_mask()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allows(self, token: int) -> bool:
        return mask_allows(self.mask, token)

    def take(self, token: int) -> bool:
        think_tokens = self._think_tokens
        if think_tokens and self._is_thinking:
            self._is_thinking = token != think_tokens.end
        elif think_tokens and self._is_first_token and token == think_tokens.start:
            self._is_thinking = True
        else:
            self._matcher.consume_token(token)
        self._is_first_token = False

        if self._matcher.is_stopped() and not self._matcher.is_error():
            return False
        self.mask = self._next_mask()
        return True

    def _next_mask(self) -> bytes:
        if self._think_tokens and self._is_thinking:
            return self._think_tokens.mask_between
        mask = self._matcher.compute_bitmask()[: self._mask_bytes]
        _check(self._matcher)
        if self._think_tokens and self._is_first_token:
            return mask_also_allowing(mask, self._think_tokens.start)
        return mask


def _check(matcher: llguidance.LLMatcher) -> None:
    if not matcher.is_error():
        return
    lines = matcher.get_error().strip().splitlines()
    reason = lines[0][:300].rstrip(".") if lines else "it matches nothing"
    raise InputError(f"The schema or grammar cannot be followed: {reason}.")


class Grammars:
    """Makes guides. `size` is that of the model's vocabulary, which may have tokens that the tokenizer lacks."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        self._tokenizer = tokenizer
        self._stop_tokens = sorted(token for token in tokenizer.vocabulary.stop_tokens if token < size)
        self._trie_lock = threading.Lock()
        self._trie: llguidance.LLTokenizer | None = None

    def guide(
        self,
        answer: Answer | None,
        tools: Tools,
        call_format: Format,
        is_single: bool,
        is_thinking: bool,
        begun: Begun = None,
    ) -> Guide:
        """Makes a guide for text that matches the answer, or for calls of the tools. This can take seconds.

        `is_single` allows only one call. `is_thinking` says that the reply starts inside its reasoning.
        """
        lark = Lark(self._tokenizer)
        alternatives = []
        if answer is not None:
            answer_start = "" if begun == "text" else lark.markup(call_format.answer_start)
            alternatives.append(f"{answer_start} {_answer_expression(lark, answer)}")
        if tools:
            alternatives.append(_calls_expression(lark, tools, call_format, is_single, begun))
        reply = f"({' | '.join(alternatives)})"

        tags = call_format.reasoning_tags
        think_tokens = None if call_format.has_channels or begun == "text" else self._think_tokens(tags)
        # Where a control token opens the reasoning but is not the whole tag, the grammar itself spells the reasoning.
        opens_with_control = self._tokenizer.control_pattern.match(tags.start) is not None
        may_start_reasoning = call_format.has_channels or (opens_with_control and not think_tokens)
        if is_thinking and not think_tokens:
            reply = f"{lark.text_until(tags.end)} {reply}"
        elif may_start_reasoning and not begun:
            reply = f"({lark.markup(tags.start)} {lark.text_until(tags.end)})? {reply}"
        return Guide(self._matcher(lark.grammar(reply)), self.size, think_tokens, is_thinking)

    def check_enforceable(self, schema: Schema) -> None:
        """Refuses a schema with a keyword that cannot be enforced."""
        lark = Lark(self._tokenizer)
        self._matcher(lark.grammar(lark.json(schema)))

    def argument_guide(self, syntax: Syntax, schema: Schema) -> Guide:
        """Makes a guide for what follows a tool's name in a call."""
        lark = Lark(self._tokenizer)
        rest_of_call = syntax.rest_rule(lark, schema)
        return Guide(self._matcher(lark.grammar(rest_of_call)), self.size)

    def _matcher(self, lark_text: str) -> llguidance.LLMatcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark_text)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._token_trie(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A reply that reasons first would find a fault only after its stream has begun.
        _check(matcher)
        return matcher

    def _think_tokens(self, tags: ReasoningTags) -> _ThinkTokens | None:
        start = self._tokenizer.token_of(tags.start)
        end = self._tokenizer.token_of(tags.end)
        if start is None or end is None:
            return None
        return _ThinkTokens(start, end, mask_allowing_all_but(self._stop_tokens, self.size))

    def _token_trie(self) -> llguidance.LLTokenizer:
        """The first request that needs the trie builds it. Requests are parsed on several threads."""
        with self._trie_lock:
            if self._trie is None:
                if not self._stop_tokens:
                    raise InputError("This model has no end-of-text token, so it cannot be held to a schema.")
                adapter = _TokenizerAdapter(self._tokenizer, self.size, self._stop_tokens)
                self._trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), eos_token=self._stop_tokens)
            return self._trie


def _answer_expression(lark: Lark, answer: Answer) -> str:
    if isinstance(answer, SchemaAnswer):
        return lark.json(answer.schema, lenient=answer.is_lenient)
    try:
        grammar = gbnf_to_lark(answer)
    except Exception as error:  # The converter has no error class of its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"The grammar is not valid GBNF: {reason:.300}.") from None
    return lark.nested(grammar)


def _calls_expression(lark: Lark, tools: Tools, call_format: Format, is_single: bool, begun: Begun) -> str:
    call = lark.rule(" | ".join(call_format.syntax.rule(lark, name, schema) for name, schema in tools.items()))
    further_calls = ""
    if not is_single and call_format.between is not None:
        further_calls = f"({lark.markup(call_format.between)} {call})*"
    # Where a turn is several messages, a call must first end the message that the prompt has begun.
    end_of_message = ""
    if begun == "text" and call_format.has_channels:
        end_of_message = lark.markup(call_format.reasoning_tags.end)
    before = lark.markup(call_format.before)
    after = lark.markup(call_format.after)
    if call_format.between and call_format.after.startswith(call_format.between):
        # The lexer never goes back, so it would take the text between two calls for the start of the longer text.
        after = f"{lark.markup(call_format.between)} {lark.markup(call_format.after.removeprefix(call_format.between))}"
    return f"{end_of_message} {before} {call} {further_calls} {after}"


class _TokenizerAdapter:
    """A tokenizer with the attributes that `llguidance.TokenizerWrapper` reads."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_tokens[0]
        self.bos_token_id = None
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        for token in range(size):
            text = tokenizer.bytes_of([token], show_control=False)
            if not text or token in stop_tokens:
                text = f"<[{token}]>".encode()  # This is how a grammar names a token that is no text.
                self.special_token_ids.append(token)
            self.tokens.append(text)

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_inner(text.decode(errors="replace"))
