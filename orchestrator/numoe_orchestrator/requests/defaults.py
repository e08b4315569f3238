"""The settings that apply where a request does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numoe.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class DiffusionFlags:
    """Each is the flag whose name has --diffusion before it. 0 leaves the choice to the model's policy."""

    steps: int = 0
    algorithm: int | None = None
    block_length: int = 0
    eps: float = 0
    alg_temp: float = 0


@dataclass(frozen=True)
class Defaults:
    sampling: pb.Sampling
    max_tokens: int | None
    template_variables: Mapping[str, Any]
    options: pb.GenerateRequest = field(default_factory=pb.GenerateRequest)  # `fill_in` reads some of its fields.
    budget_message: str = ""  # Reasoning that is over its budget ends with these words.
    diffusion: DiffusionFlags = field(default_factory=DiffusionFlags)

    def fill_in(self, request: pb.GenerateRequest) -> None:
        options = self.options
        request.ignore_eos |= options.ignore_eos
        request.reasoning_format = request.reasoning_format or options.reasoning_format
        if not request.stop:
            request.stop.extend(options.stop)
        if not request.logit_bias:
            request.logit_bias.update(options.logit_bias)
        if not (request.grammar or request.json_schema or request.tools):
            request.grammar = options.grammar
            request.json_schema = options.json_schema
            request.lenient_schema = True
        if request.messages and not request.HasField("reasoning_budget") and options.HasField("reasoning_budget"):
            request.reasoning_budget = options.reasoning_budget
