"""Checks a request, and turns it into sequences. This can be slow, so it runs on a thread."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numoe.errors import InputError
from numoe.plan import MAX_BIASES, MAX_TOP
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.json_text import parse_object
from numoe_orchestrator.requests.output import Answer
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS
from numoe_orchestrator.text.tool_calls.calls import Tools
from numoe_orchestrator.text.tool_calls.splitter import Splitter, splitter_for

if TYPE_CHECKING:
    from numoe_orchestrator.requests.constraints import Constraints, MakeConstraint

MAX_ANSWERS = 16
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_MESSAGES = 16384
MAX_TOOLS, MAX_NAME_CHARACTERS = 512, 256
MAX_SCHEMA_CHARACTERS = 256 << 10


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int  # the most tokens of one sequence
    context_hint: str  # what would allow more


@dataclass(frozen=True)
class Defaults:
    """Where a request does not say."""

    sampling: pb.Sampling
    max_tokens: int | None
    template_variables: Mapping[str, Any]


class TooLongError(InputError):
    """Agents shorten their conversation when they get this one."""


class Reader:
    def __init__(self, chat: Chat, limits: Callable[[], Limits], defaults: Defaults) -> None:
        self.tokenizer, self.chat, self._limits, self._defaults = chat.tokenizer, chat, limits, defaults
        self._recommended = sampling.within_limits(self.tokenizer.vocabulary.sampling)

    def answers_for(self, request: pb.GenerateRequest) -> list[Answer]:
        schemas = _schemas_of(request)
        self._check_options(request, schemas)
        settings = sampling.resolve(self._recommended, self._defaults.sampling, request.sampling)
        tokens = self.checked(self._prompt_of(request, schemas), "prompt")
        longest, most = self._limits().context + 1, request.max_tokens or self._defaults.max_tokens
        tools = {} if request.tool_choice == "none" else schemas
        ending = self.tokenizer.decode(tokens[-8:]) if request.messages else ""

        def splitter() -> Splitter:
            return splitter_for(
                self.chat.format,
                tools,
                ending,
                bool(request.json_schema),
                request.continue_last_message,
                self.tokenizer.control_pattern,
            )

        if not self.chat.can_reason or request.reasoning_budget >= (most or longest):
            request.ClearField("reasoning_budget")  # It cannot be reached, and watching for it would cost speed.
        make_constraint = self._constraint_maker(request, tools, splitter)
        ends = self.chat.stop_tokens if request.messages else self.tokenizer.vocabulary.stop_tokens
        stop_tokens = frozenset(request.stop_token_ids).union(() if request.ignore_eos else ends)

        def answer(index: int) -> Answer:
            sequence = Sequence(
                list(tokens),
                sampling.resolve(settings, pb.Sampling(seed=(settings.seed + index) % 2**64)),
                min(longest, len(tokens) + (most or longest)),  # The last token is never read, so it needs no room.
                stop_tokens,
                dict(request.logit_bias),
                min(request.logprobs, self._limits().vocabulary) if request.HasField("logprobs") else None,
                make_constraint(),
            )
            return Answer(index, sequence, self.tokenizer, request, splitter() if request.messages else None)

        return [answer(index) for index in range(request.n or 1)]

    def prompt_of(self, request: pb.GenerateRequest) -> Collection[int]:
        return self._prompt_of(request, _schemas_of(request))

    def _prompt_of(self, request: pb.GenerateRequest, schemas: Tools) -> Collection[int]:
        if sum(map(bool, (request.prompt, request.messages, request.token_ids))) != 1:
            raise InputError("Give exactly one of prompt, messages and token_ids, and do not leave it empty.")
        if not request.messages:
            if request.tools or request.chat_template_kwargs or request.continue_last_message:
                raise InputError("tools, chat_template_kwargs and continue_last_message need messages.")
            return request.token_ids or self.tokenizer.with_bos(self.tokenizer.encode(request.prompt))
        if len(request.messages) > MAX_MESSAGES or not all(message.role for message in request.messages):
            raise InputError(f"Give up to {MAX_MESSAGES} messages, each with a role.")
        names: dict[str, str] = {}  # A client may use an id again in a later turn.
        messages = []
        for message in request.messages:
            names |= {call.id: call.name for call in message.tool_calls}
            messages.append(_for_templates(message, names))
        tools = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": parameters}}
            for t, parameters in zip(request.tools, schemas.values(), strict=True)
            if request.tool_choice != "none"
        ]
        given = parse_object(request.chat_template_kwargs, "chat_template_kwargs", MAX_TEXT_CHARACTERS)
        return self.chat.encode(
            messages, tools, {**self._defaults.template_variables, **given}, request.continue_last_message
        )

    def checked(self, tokens: Collection[int], what: str) -> list[int]:
        if not tokens:
            raise InputError(f"The {what} has no tokens.")
        if len(tokens) > (context := self._limits().context):
            problem = f"The {what} has {len(tokens)} tokens, but the context holds {context}."
            raise TooLongError(f"{problem} {self._limits().context_hint}")
        return self.known(tokens)

    def fit(self, sequence: Sequence) -> None:
        """A new placement may have shrunk the context since the sequence was made."""
        self.checked(sequence.tokens, "prompt")
        sequence.max_length = min(sequence.max_length, self._limits().context + 1)

    def known(self, tokens: Iterable[int]) -> list[int]:
        ids, size = list(tokens), self._limits().vocabulary
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise InputError(f"Token {token} is not in the vocabulary, which runs from 0 to {size - 1}.")
        return ids

    def _check_options(self, request: pb.GenerateRequest, schemas: Tools) -> None:
        if request.HasField("max_tokens") and request.max_tokens < 1:
            raise InputError(f"max_tokens is {request.max_tokens}, but must be at least 1.")
        if request.HasField("n") and not 1 <= request.n <= MAX_ANSWERS:
            raise InputError(f"n is {request.n}, but must be from 1 to {MAX_ANSWERS}.")
        if not 0 <= request.logprobs <= MAX_TOP:
            raise InputError(f"logprobs asks for {request.logprobs} tokens, but must be from 0 to {MAX_TOP}.")
        if len(request.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
            raise InputError(f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_CHARACTERS} characters each.")
        if len(self.known(request.logit_bias)) > MAX_BIASES or not all(
            abs(x) <= 100 for x in request.logit_bias.values()
        ):
            raise InputError(f"logit_bias takes up to {MAX_BIASES} tokens, with values from -100 to 100.")
        if len(self.known(request.stop_token_ids)) > MAX_STOPS:
            raise InputError(f"Give up to {MAX_STOPS} stop_token_ids.")
        if request.HasField("reasoning_budget") and (request.reasoning_budget < 0 or not request.messages):
            raise InputError("A reasoning budget needs messages, and cannot be below 0.")
        if request.tool_choice not in ("", "auto", "none", "required"):
            raise InputError(f"tool_choice is {request.tool_choice!r:.60}, but must be auto, none or required.")
        if request.tool_choice == "required" and not request.tools:
            raise InputError("tool_choice requires a call, but there are no tools.")
        if request.required_tool and (request.tool_choice == "none" or request.required_tool not in schemas):
            raise InputError(f"The required tool {request.required_tool!r:.60} is not among the tools on offer.")

    def _constraint_maker(
        self, request: pb.GenerateRequest, tools: Tools, splitter: Callable[[], Splitter]
    ) -> "MakeConstraint":
        is_forced = request.tool_choice == "required" or request.required_tool
        is_watched = request.HasField("reasoning_budget") or any(tool.strict for tool in request.tools)
        if not (is_forced or is_watched or request.json_schema):
            return lambda: None
        schema = parse_object(request.json_schema, "The schema", MAX_SCHEMA_CHARACTERS) if request.json_schema else None
        return self._constraints.for_request(request, schema, tools, splitter)

    @cached_property
    def _constraints(self) -> "Constraints":
        from numoe_orchestrator.requests.constraints import Constraints  # Few services ever need llguidance.

        return Constraints(self.tokenizer, self.chat.format, self._limits().vocabulary)


def _schemas_of(request: pb.GenerateRequest) -> Tools:
    names = {tool.name for tool in request.tools if 0 < len(tool.name) <= MAX_NAME_CHARACTERS}
    if not len(names) == len(request.tools) <= MAX_TOOLS:
        raise InputError(
            f"Give up to {MAX_TOOLS} tools, each with its own name of up to {MAX_NAME_CHARACTERS} characters."
        )
    return {
        tool.name: parse_object(tool.parameters, f"The schema of {tool.name!r}", MAX_SCHEMA_CHARACTERS)
        or {"type": "object", "properties": {}}
        for tool in request.tools
    }


def _for_templates(message: pb.Message, tool_names: Mapping[str, str]) -> dict[str, Any]:
    def call(c: pb.ToolCall) -> dict[str, Any]:
        arguments = parse_object(c.arguments, f"The call of {c.name!r:.60}", MAX_TEXT_CHARACTERS)
        return {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": arguments}}

    extras = {"reasoning_content": message.reasoning, "tool_calls": list(map(call, message.tool_calls))}
    extras |= {"tool_call_id": message.tool_call_id, "name": tool_names.get(message.tool_call_id or "\0", message.name)}
    return {"role": message.role, "content": message.content} | {key: value for key, value in extras.items() if value}
