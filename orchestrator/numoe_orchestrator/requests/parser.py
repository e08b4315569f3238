"""Checks a request, and turns it into sequences. This can be slow, so it runs on a thread."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from numoe.errors import InputError
from numoe.models.vision.encoder import Encoder
from numoe.step_proto import sampler_from_proto
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.breakers import Breakers
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.requests.diffusion import CanvasPolicies, refuse_causal_options
from numoe_orchestrator.requests.images import RequestImages, with_placeholders
from numoe_orchestrator.requests.json_text import parse_object
from numoe_orchestrator.requests.limits import TokenLimits
from numoe_orchestrator.requests.options import check_options, requires_call, wants_no_tokens
from numoe_orchestrator.requests.output import OutputProcessor, ReplyPolicy
from numoe_orchestrator.requests.template_input import template_messages, template_tools, tool_schemas
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.chat.prefill import read_prefill
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS
from numoe_orchestrator.text.tool_calls.calls import Tools
from numoe_orchestrator.text.tool_calls.splitter import Begun
from numoe_orchestrator.text.tool_calls.splitters import splitter_for

if TYPE_CHECKING:
    from numoe_orchestrator.requests.constraints import ConstraintCompiler, MakeConstraint, MakeSplitter

_ENDING_TOKENS = 8  # This much of a prompt's end tells whether the reply starts inside its reasoning.


class _Prompt(NamedTuple):
    tokens: Collection[int]
    images: RequestImages | None
    image_order: list[int]


class RequestParser:
    def __init__(
        self,
        chat: Chat,
        current_limits: Callable[[], TokenLimits],
        defaults: Defaults,
        encoder: Encoder | None = None,
        canvases: CanvasPolicies | None = None,
    ) -> None:
        self.canvases = canvases
        self.encoder = encoder
        self.chat = chat
        self.tokenizer = chat.tokenizer
        self._current_limits = current_limits
        self._defaults = defaults
        self._recommended_sampling = sampling.within_limits(self.tokenizer.vocabulary.sampling)
        if canvases:
            self._recommended_sampling = canvases.usual_sampling

    @property
    def limits(self) -> TokenLimits:
        """These can change with a new placement."""
        return self._current_limits()

    def parse(self, request: pb.GenerateRequest, scope: bytes = b"") -> list[OutputProcessor]:
        """Returns an output processor for each sequence that the request asks for. `PrefixKeys` explains the scope."""
        self._defaults.fill_in(request)
        schemas = tool_schemas(request)
        check_options(request, self.limits)
        settings = self.sampling_for(request.sampling)
        sampler = sampler_from_proto(settings)
        prompt = self._prompt_of(request, schemas)
        limits = self.limits
        tokens = limits.checked_text(prompt.tokens, "prompt")
        pictures = prompt.images.pictures(tokens, prompt.image_order, scope) if prompt.images else ()
        if pictures and request.echo:
            raise InputError("A prompt that has images cannot be echoed.")

        longest = limits.context + 1  # The last token is never read, so it needs no place in the KV cache.
        max_tokens = request.max_tokens or self._defaults.max_tokens or longest
        if wants_no_tokens(request):
            max_tokens = 1  # The prompt is read, and the output processor drops the token that this gives.
        if not self.chat.can_reason or request.reasoning_budget >= max_tokens:
            request.ClearField("reasoning_budget")  # The budget cannot be reached, and watching it would cost speed.
        if self.canvases:
            refuse_causal_options(request, sampler)
        top_logprobs = min(request.logprobs, limits.vocabulary) if request.HasField("logprobs") else None
        tools = {} if request.tool_choice == "none" else schemas
        make_splitter = self._splitter_maker(request, tools, tokens)
        make_constraint = self._constraint_maker(request, tools, make_splitter)
        breakers = self._breakers.mask_for(tuple(settings.dry_sequence_breakers)) if "dry" in sampler.chain else b""
        message_ends = self._message_ends(tokens) if request.messages else ()
        stop_tokens = self._stop_tokens(request)

        outputs = []
        for index in range(request.n or 1):
            own_sampler = replace(sampler, seed=(sampler.seed + index) % 2**64)
            policy: ReplyPolicy
            if self.canvases:
                policy = self.canvases.make(len(tokens), own_sampler, max_tokens, stop_tokens, limits)
            else:
                policy = Generating(
                    sampler=own_sampler,
                    max_length=min(longest, len(tokens) + max_tokens),
                    stop_tokens=stop_tokens,
                    biases=dict(request.logit_bias),
                    top_logprobs=top_logprobs,
                    constraint=make_constraint(),
                    breakers=breakers,
                )
            splitter = make_splitter() if request.messages else None
            output = OutputProcessor(index, tokens, policy, self.tokenizer, request, splitter)
            output.sequence.message_ends = message_ends
            output.sequence.pictures = pictures
            output.sequence.prefix_keys = PrefixKeys(scope, [picture.placed for picture in pictures])
            outputs.append(output)
        return outputs

    def check_defaults(self) -> None:
        """Refuses a default grammar or bias now, and not in every request."""
        self.parse(pb.GenerateRequest(token_ids=[0]))

    def sampling_for(self, asked: pb.Sampling) -> pb.Sampling:
        return sampling.resolve(self._recommended_sampling, self._defaults.sampling, asked)

    def prompt_of(self, request: pb.GenerateRequest) -> Collection[int]:
        return self._prompt_of(request, tool_schemas(request)).tokens

    def fit_to_context(self, output: OutputProcessor) -> None:
        """Checks a sequence again, since a new placement may have shrunk the context after it was parsed."""
        limits = self.limits
        limits.checked_text(output.sequence.tokens, "prompt")
        output.policy.max_length = min(output.policy.max_length, limits.context + 1)
        if not isinstance(output.policy, Generating):
            limits.checked_text(output.sequence.tokens + output.policy.canvas, "prompt with its canvas")
            output.policy.room = min(output.policy.room, limits.context)

    def _prompt_of(self, request: pb.GenerateRequest, schemas: Tools) -> _Prompt:
        given = [form for form in (request.prompt, request.messages, request.token_ids) if form]
        if len(given) != 1:
            raise InputError("Give exactly one of prompt, messages and token_ids, and do not leave it empty.")
        if request.messages:
            return self._chat_prompt(request, schemas)
        if request.tools or request.chat_template_kwargs or request.continue_last_message:
            raise InputError("tools, chat_template_kwargs and continue_last_message need messages.")
        tokens = request.token_ids or self.tokenizer.with_bos(self.tokenizer.encode(request.prompt))
        return _Prompt(tokens, images=None, image_order=[])

    def _chat_prompt(self, request: pb.GenerateRequest, schemas: Tools) -> _Prompt:
        images = None
        if self.encoder and any(message.images for message in request.messages):
            if request.continue_last_message and request.messages[-1].images:
                raise InputError("A message that is continued cannot have images.")
            images = RequestImages(request.messages, self.encoder, self.tokenizer)
        messages = template_messages(request, images.marked if images else with_placeholders)
        tools = template_tools(request, schemas)
        variables = dict(self._defaults.template_variables)
        variables.update(parse_object(request.chat_template_kwargs, "chat_template_kwargs", MAX_TEXT_CHARACTERS))
        spelling = images.spelling if images else None
        encoded = self.chat.encode(messages, tools, variables, request.continue_last_message, spelling)
        return _Prompt(encoded.tokens, images, encoded.image_order)

    def _message_ends(self, tokens: list[int]) -> tuple[int, ...]:
        stop_tokens = frozenset(self.chat.stop_tokens)
        return tuple(position + 1 for position, token in enumerate(tokens) if token in stop_tokens)

    def _stop_tokens(self, request: pb.GenerateRequest) -> frozenset[int]:
        requested = frozenset(request.stop_token_ids)
        if request.ignore_eos:
            return requested
        if request.messages:
            return requested.union(self.chat.stop_tokens)
        return requested.union(self.tokenizer.vocabulary.stop_tokens)

    def _begun_part(self, request: pb.GenerateRequest) -> Begun:
        if not request.messages:
            return "text"  # A bare prompt has no channels to open.
        if not request.continue_last_message:
            return None
        return read_prefill(request.messages[-1].content, request.messages[-1].reasoning, self.chat.format).begun

    def _splitter_maker(self, request: pb.GenerateRequest, tools: Tools, prompt: list[int]) -> "MakeSplitter":
        ending = self.tokenizer.decode(prompt[-_ENDING_TOKENS:]) if request.messages else ""
        begun = self._begun_part(request)
        is_json = bool(request.json_schema)
        return lambda: splitter_for(self.chat.format, tools, ending, is_json, begun, self.tokenizer.control_pattern)

    def _constraint_maker(
        self, request: pb.GenerateRequest, tools: Tools, make_splitter: "MakeSplitter"
    ) -> "MakeConstraint":
        if not needs_constraint(request):
            return lambda: None
        return self._constraint_compiler.compile(request, tools, self._begun_part(request), make_splitter)

    @cached_property
    def _constraint_compiler(self) -> "ConstraintCompiler":
        from numoe_orchestrator.requests.constraints import ConstraintCompiler  # Few services ever need llguidance.

        return ConstraintCompiler(
            self.tokenizer, self.chat.format, self.limits.vocabulary, self._defaults.budget_message
        )

    @cached_property
    def _breakers(self) -> Breakers:
        return Breakers(self.tokenizer, self.limits.vocabulary)


def needs_constraint(request: pb.GenerateRequest) -> bool:
    is_watched = request.HasField("reasoning_budget") or any(tool.strict for tool in request.tools)
    return bool(requires_call(request) or is_watched or request.json_schema or request.grammar)
