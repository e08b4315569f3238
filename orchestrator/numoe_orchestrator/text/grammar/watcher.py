"""Lets a model write freely, and steps in only for a strict tool's arguments, or when its reasoning is over budget."""

from collections import deque
from collections.abc import Mapping

from numoe.errors import NumoeError
from numoe_orchestrator.text.grammar.constraint import Constraint, mask_of
from numoe_orchestrator.text.grammar.grammar import Guide
from numoe_orchestrator.text.tokenizer.stream import TextStream
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer
from numoe_orchestrator.text.tool_calls.calls import JSON_CALL, Call, OpenCall, Syntax
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.splitter import Splitter

# The key is a tool's name, and the syntax that its call began in.
ArgumentGuides = Mapping[tuple[str, Syntax], Guide]


class _ReplyFollower:
    """Splits a reply token by token, as the output processor will do later."""

    def __init__(self, tokenizer: Tokenizer, splitter: Splitter) -> None:
        self.splitter = splitter
        self._tokenizer = tokenizer
        self._stream = TextStream(stops=[])
        self._shown_controls = tokenizer.controls_in(splitter.markup)

    def take(self, token: int) -> list[Call]:
        """Returns the calls that the token completes."""
        data = self._tokenizer.bytes_of([token], show_control=token in self._shown_controls)
        parts = self.splitter.feed(self._stream.feed(data))
        return [content for _, content in parts if isinstance(content, Call)]


class StrictCalls:
    """A `Constraint`. Once a call has named a strict tool, the rest of that call is held to the tool's schema."""

    def __init__(self, tokenizer: Tokenizer, splitter: Splitter, guides: ArgumentGuides) -> None:
        self.mask = b""
        self._tokenizer = tokenizer
        self._follower = _ReplyFollower(tokenizer, splitter)
        self._guides = guides
        self._active_guide: Guide | None = None
        self._guided_tools: list[str] = []  # Calls of these were guided, and the splitter has yet to report them.

    def take(self, token: int) -> bool:
        for call in self._follower.take(token):
            if call.name in self._guided_tools:
                self._guided_tools.remove(call.name)
            elif (call.name, JSON_CALL) in self._guides:
                self._check_unguided(call)

        if self._active_guide is None:
            self._start_guiding_if_strict()
        elif not self._active_guide.take(token):
            self._active_guide = None
        self.mask = self._active_guide.mask if self._active_guide else b""
        return True

    def _start_guiding_if_strict(self) -> None:
        open_call = self._follower.splitter.open_call()
        if open_call is None or (open_call.name, open_call.syntax) not in self._guides:
            return
        self._active_guide = self._guide_after(open_call)
        self._guided_tools.append(open_call.name)

    def _check_unguided(self, call: Call) -> None:
        """A call may come too fast to be guided, or with its name last. It passes if it fits the schema even so."""
        open_call = JSON_CALL.opening(JSON_CALL.write(call, index=0))
        assert open_call
        self._guide_after(open_call)

    def _guide_after(self, open_call: OpenCall) -> Guide | None:
        """Returns a guide that has seen what the model wrote after the name, or None if that was all of the call."""
        guide = self._guides[open_call.name, open_call.syntax].copy()
        for token in self._tokenizer.encode_markup(open_call.rest):
            if not guide.allows(token):
                raise NumoeError(
                    f"The model's call of the strict tool {open_call.name!r} does not fit its schema. Try again."
                )
            if not guide.take(token):
                return None
        return guide


class ReasoningBudget:
    """A `Constraint` that forces the end of the reasoning after `budget` tokens of it. Otherwise it obeys `inner`.

    `last_words` are forced just before that end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        splitter: Splitter,
        call_format: Format,
        budget: int,
        vocabulary: int,
        inner: Constraint | None,
        last_words: str = "",
    ) -> None:
        self._follower = _ReplyFollower(tokenizer, splitter)
        self._tokens_left = budget
        self._vocabulary_size = vocabulary
        self._inner = inner
        end_tag = tokenizer.encode_markup(call_format.reasoning_tags.end)
        self._reasoning_end = tokenizer.encode_inner(last_words) + end_tag
        self._answer_start = tokenizer.encode_markup(call_format.answer_start)
        self._forced_tokens: deque[int] = deque()
        self._has_forced_an_end = False
        self.mask = self._next_mask()

    def take(self, token: int) -> bool:
        if self._follower.splitter.is_thinking:
            self._tokens_left -= 1
        self._follower.take(token)
        if self._forced_tokens:
            self._forced_tokens.popleft()
        may_go_on = self._inner.take(token) if self._inner else True
        self.mask = self._next_mask()
        return may_go_on

    def _next_mask(self) -> bytes:
        is_over_budget = self._tokens_left <= 0 and self._follower.splitter.is_thinking
        if is_over_budget and not self._forced_tokens:
            self._forced_tokens.extend(self._reasoning_end)
            if self._has_forced_an_end:
                # A model that starts to reason again is led all the way to its answer.
                self._forced_tokens.extend(self._answer_start)
            self._has_forced_an_end = True
        if self._forced_tokens:
            return mask_of([self._forced_tokens[0]], self._vocabulary_size)
        return self._inner.mask if self._inner else b""
