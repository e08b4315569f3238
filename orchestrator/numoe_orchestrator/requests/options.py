"""Checks a request's options, which are all its fields besides the prompt and the sampling."""

from numoe.errors import InputError
from numoe.limits import MAX_BIASES, MAX_TOP
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.config.choices import REASONING_FORMATS
from numoe_orchestrator.requests.limits import TokenLimits

MAX_SEQUENCES = 16
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_IMAGE_BYTES = 20 << 20
MAX_BIAS = 100
MAX_GRAMMAR_CHARACTERS = 256 << 10


def check_options(request: pb.GenerateRequest, limits: TokenLimits) -> None:
    _check_counts(request)
    _check_stops_and_biases(request, limits)
    if request.HasField("reasoning_budget") and (request.reasoning_budget < 0 or not request.messages):
        raise InputError("A reasoning budget needs messages, and cannot be below 0.")
    if request.reasoning_format not in ("", *REASONING_FORMATS):
        raise InputError(f"reasoning_format must be one of {', '.join(REASONING_FORMATS)}.")
    _check_grammar(request)
    _check_tool_choice(request)


def requires_call(request: pb.GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.required_tool)


def wants_no_tokens(request: pb.GenerateRequest) -> bool:
    """Such a request only has its prompt read, to score it or to fill the prefix cache."""
    return request.HasField("max_tokens") and request.max_tokens == 0


def _check_counts(request: pb.GenerateRequest) -> None:
    if request.HasField("max_tokens") and request.max_tokens < (0 if request.echo else 1):
        raise InputError(f"max_tokens is {request.max_tokens}, but must be at least 1.")
    if request.HasField("n") and not 1 <= request.n <= MAX_SEQUENCES:
        raise InputError(f"n is {request.n}, but must be from 1 to {MAX_SEQUENCES}.")
    if not 0 <= request.logprobs <= MAX_TOP:
        raise InputError(f"logprobs asks for {request.logprobs} tokens, but must be from 0 to {MAX_TOP}.")


def _check_stops_and_biases(request: pb.GenerateRequest, limits: TokenLimits) -> None:
    stops_fit = all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop)
    if len(request.stop) > MAX_STOPS or not stops_fit:
        raise InputError(f"Give up to {MAX_STOPS} stop strings, of 1 to {MAX_STOP_CHARACTERS} characters each.")

    biased_tokens = limits.checked_tokens(request.logit_bias)
    biases_fit = all(abs(bias) <= MAX_BIAS for bias in request.logit_bias.values())
    if len(biased_tokens) > MAX_BIASES or not biases_fit:
        raise InputError(f"logit_bias takes up to {MAX_BIASES} tokens, with values from -{MAX_BIAS} to {MAX_BIAS}.")

    if len(limits.checked_tokens(request.stop_token_ids)) > MAX_STOPS:
        raise InputError(f"Give up to {MAX_STOPS} stop_token_ids.")


def _check_grammar(request: pb.GenerateRequest) -> None:
    if len(request.grammar) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"The grammar has more than {MAX_GRAMMAR_CHARACTERS} characters.")
    if request.grammar and (request.json_schema or (request.tools and request.tool_choice != "none")):
        raise InputError("A grammar goes with neither a schema nor tools.")


def _check_tool_choice(request: pb.GenerateRequest) -> None:
    if request.tool_choice not in ("", "auto", "none", "required"):
        raise InputError(f"tool_choice is {request.tool_choice!r:.60}, but must be auto, none or required.")
    if request.tool_choice == "required" and not request.tools:
        raise InputError("tool_choice requires a call, but there are no tools.")
    if not request.required_tool:
        return
    is_listed = any(tool.name == request.required_tool for tool in request.tools)
    if request.tool_choice == "none" or not is_listed:
        raise InputError(f"The required tool {request.required_tool!r:.60} is not among the tools on offer.")
