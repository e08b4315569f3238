"""Lets a model write freely, and steps in only for a strict tool's arguments, or when its reasoning is over budget."""

from collections import deque
from collections.abc import Mapping

from numoe.errors import NumoeError
from numoe.plan import mask_bytes
from numoe_orchestrator.engine.policies.generating import Constraint
from numoe_orchestrator.text.grammar.grammar import Guide
from numoe_orchestrator.text.tokenizer.stream import TextStream
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import JSON_CALL, Call, OpenCall, Syntax
from numoe_orchestrator.text.tool_calls.formats import THOUGHT, Format
from numoe_orchestrator.text.tool_calls.splitter import Splitter

ArgumentGuides = Mapping[tuple[str, Syntax], Guide]  # by the tool's name, and the syntax that its call began in


class _Reading:
    """Follows a reply token by token, as its `Answer` will do later."""

    def __init__(self, tokenizer: Tokenizer, splitter: Splitter) -> None:
        self.splitter = splitter
        self._tokenizer, self._stream = tokenizer, TextStream([])
        self._shown = tokenizer.controls_in(splitter.markup)

    def take(self, token: int) -> list[Call]:
        text = self._stream.feed(self._tokenizer.bytes_of([token], show_control=token in self._shown))
        return [part[1] for part in self.splitter.feed(text) if part[0] == "call"]


class StrictCalls:
    """A `Constraint`. Once a call has named a strict tool, the rest of that call is held to the tool's schema."""

    def __init__(self, tokenizer: Tokenizer, splitter: Splitter, guides: ArgumentGuides) -> None:
        self.mask = b""
        self._tokenizer, self._reading, self._guides = tokenizer, _Reading(tokenizer, splitter), guides
        self._guide: Guide | None = None
        self._guided: list[str] = []  # These are the tools of calls that were guided, and that are not reported yet.

    def take(self, token: int) -> bool:
        for call in self._reading.take(token):
            if call.name in self._guided:
                self._guided.remove(call.name)
            elif (call.name, JSON_CALL) in self._guides:
                # It came too fast to be guided, or with its name last. It passes if it fits all the same.
                opened = JSON_CALL.opening(JSON_CALL.write(call, 0))
                assert opened
                self._caught_up(opened)
        if self._guide:
            self._guide = self._guide if self._guide.take(token) else None
        elif (opened := self._reading.splitter.open_call()) and (opened.name, opened.syntax) in self._guides:
            self._guide = self._caught_up(opened)
            self._guided.append(opened.name)
        self.mask = self._guide.mask if self._guide else b""
        return True

    def _caught_up(self, opened: OpenCall) -> Guide | None:
        """A guide that has seen what the model wrote after the name, or None if that was all of the call."""
        guide = self._guides[opened.name, opened.syntax].copy()
        for token in self._tokenizer.encode_markup(opened.rest):
            if not guide.allows(token):
                raise NumoeError(
                    f"The model's call of the strict tool {opened.name!r} does not fit its schema. Try again."
                )
            if not guide.take(token):
                return None
        return guide


class ReasoningBudget:
    """A `Constraint` around another, if any. After `budget` tokens of reasoning, it writes the end of the reasoning."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        splitter: Splitter,
        form: Format,
        budget: int,
        vocabulary: int,
        inner: Constraint | None,
    ) -> None:
        self._reading, self._left, self._inner = _Reading(tokenizer, splitter), budget, inner
        self._mask_bytes = mask_bytes(vocabulary)
        self._ending = tokenizer.encode_markup(form.thought[1] if form.thought else THOUGHT)
        self._answer_start = tokenizer.encode_markup(form.answer_start)
        self._forced: deque[int] = deque()
        self._has_ended = False
        self.mask = self._next_mask()

    def take(self, token: int) -> bool:
        self._left -= self._reading.splitter.is_thinking
        self._reading.take(token)
        if self._forced:
            self._forced.popleft()
        goes_on = not self._inner or self._inner.take(token)
        self.mask = self._next_mask()
        return goes_on

    def _next_mask(self) -> bytes:
        if not self._forced and self._left <= 0 and self._reading.splitter.is_thinking:
            # A model that starts to reason again is led all the way to its answer.
            self._forced.extend(self._ending + (self._answer_start if self._has_ended else []))
            self._has_ended = True
        if self._forced:
            return (1 << self._forced[0]).to_bytes(self._mask_bytes, "little")
        return self._inner.mask if self._inner else b""
