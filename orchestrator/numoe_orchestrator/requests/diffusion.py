"""Makes a diffusion model's policies, and refuses the options that cannot apply to one."""

from dataclasses import dataclass

from numoe.errors import InputError
from numoe.models.model import Diffusion
from numoe.step import Sampler
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.policies.renoising import USUAL_STEPS, Renoising
from numoe_orchestrator.engine.policies.unmasking import Order, Schedule, Unmasking
from numoe_orchestrator.requests.defaults import DiffusionFlags
from numoe_orchestrator.requests.limits import TokenLimits, TooLongError
from numoe_orchestrator.requests.options import requires_call

_NEED_EARLIER_TOKENS = {
    "penalties": "A repeat, frequency or presence penalty",
    "dry": "DRY",
    "mirostat_1": "Mirostat",
    "mirostat_2": "Mirostat",
}


@dataclass(frozen=True)
class CanvasPolicies:
    diffusion: Diffusion
    step_rows: int
    flags: DiffusionFlags

    def __post_init__(self) -> None:
        flags = self.flags
        if flags.block_length and flags.eps:
            raise InputError("Give --diffusion-block-length or --diffusion-eps, and not both.")
        is_any_for_masks = flags.algorithm is not None or flags.block_length or flags.eps or flags.alg_temp
        if self.diffusion.mask_token is None and is_any_for_masks:
            raise InputError("This model has no masks, so --diffusion-steps is the only schedule that it takes.")

    @property
    def usual_sampling(self) -> pb.Sampling:
        """This takes the place of what the model's file recommends for its causal relatives."""
        return pb.Sampling(top_k=0, top_p=1, min_p=0) if self.diffusion.mask_token is None else pb.Sampling()

    def make(
        self, prompt_length: int, sampler: Sampler, max_tokens: int, stop_tokens: frozenset[int], limits: TokenLimits
    ) -> Unmasking | Renoising:
        mask_token = self.diffusion.mask_token
        room = limits.context if mask_token is None else min(limits.context, self.step_rows)
        if prompt_length >= room:
            hint = limits.context_hint if room == limits.context else "Its whole text must fit a step, so raise -ub."
            problem = f"The prompt has {prompt_length} tokens, which exceeds the available context size of {room - 1}."
            raise TooLongError(f"{problem} {hint}")

        policy: Unmasking | Renoising
        max_length = min(room, prompt_length + max_tokens)
        canvas_tokens = min(self.diffusion.canvas_tokens, self.step_rows)
        if mask_token is None:
            policy = Renoising(
                sampler=sampler,
                max_length=max_length,
                stop_tokens=stop_tokens,
                canvas_tokens=canvas_tokens,
                room=room,
                vocabulary=limits.vocabulary,
                steps=self.flags.steps or USUAL_STEPS,
            )
        else:
            policy = Unmasking(
                sampler=sampler,
                max_length=max_length,
                stop_tokens=stop_tokens,
                canvas_tokens=canvas_tokens,
                room=max_length,
                mask_token=mask_token,
                schedule=self._schedule,
            )
        policy.begin_canvas(prompt_length)
        return policy

    @property
    def _schedule(self) -> Schedule:
        flags = self.flags
        usual = Schedule()
        order = usual.order if flags.algorithm is None else Order(flags.algorithm)
        block_length = flags.block_length or usual.block_length
        return Schedule(flags.steps or usual.steps, order, block_length, flags.eps, flags.alg_temp)


def refuse_causal_options(request: pb.GenerateRequest, sampler: Sampler) -> None:
    is_asked_for = {
        "A grammar": request.grammar,
        "A JSON schema": request.json_schema,
        "A tool call that is required": requires_call(request),
        "A strict tool": any(tool.strict for tool in request.tools),
        "A reasoning budget": request.HasField("reasoning_budget"),
        "logit_bias": request.logit_bias,
        "logprobs": request.HasField("logprobs"),
    }
    for name in sampler.chain:
        if name in _NEED_EARLIER_TOKENS:
            is_asked_for[_NEED_EARLIER_TOKENS[name]] = True
    for name, is_on in is_asked_for.items():
        if is_on:
            raise InputError(f"{name} cannot apply to a diffusion model, which writes many tokens at once.")
