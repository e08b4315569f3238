"""The plain Llama or Mixtral, whose methods a family overrides where it differs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import Routing
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Block
from numoe.models.sublayers.attention import GroupedQueryAttention, HeadNorms
from numoe.models.sublayers.base import Module, RmsNorm
from numoe.models.sublayers.feed_forward import DenseFeedForward, RoutedExperts, Router
from numoe.models.sublayers.residual import MixtureOfExperts, PreNorm
from numoe.models.sublayers.vocabulary import OutputLayer, OutputProjection, TokenEmbedding

BlockTensors = dict[str, Tensor]  # They go by GGUF's names, without "blk.N.".

# A family names these optional tensors in `needs` or in `allows`.
QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")
OUTPUT_BIAS = ("attn_output.bias",)
HEAD_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")
SINKS = ("attn_sinks.weight",)
ROUTER_BIAS = ("ffn_gate_inp.bias",)
PREFERENCES = ("exp_probs_b.bias",)
EXPERT_BIASES = ("ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias")
SHARED_EXPERT = ("ffn_gate_shexp.weight", "ffn_up_shexp.weight", "ffn_down_shexp.weight")
SHARED_EXPERT_GATE = ("ffn_gate_inp_shexp.weight",)


@dataclass(frozen=True)
class Family:
    name: str  # This is GGUF's architecture.
    model_types: tuple[str, ...]  # These are Hugging Face's.
    needs: tuple[str, ...] = ()  # Every block that can have these tensors must have them.
    allows: tuple[str, ...] = ()  # These tensors are used if a block has them.
    adjacent_rope_in_gguf: bool = False
    normalises_routes: bool = True  # This holds unless the file says otherwise.
    # These are GGUF's names for a block's tensors in a Hugging Face folder, where the usual ones do not hold.
    folder_names: Mapping[str, str] = field(default_factory=dict)

    # Some files have other names for the tensors of a block.
    synonyms: ClassVar[Mapping[str, str]] = {
        "post_attention_norm.weight": "ffn_norm.weight",
        "attn_sinks": "attn_sinks.weight",
        "ssm_a": "ssm_a.weight",
        "ssm_dt.bias": "ssm_dt.weight",
    }

    # These methods bring tensors into the form that the sublayers name.

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """A tensor that makes no sense is left as it is, for the check of shapes to report."""

    def arrange_output_norm(self, settings: Hyperparameters, weight: Tensor) -> Tensor:
        return weight

    # These methods describe the model.

    def embedding(self, settings: Hyperparameters) -> TokenEmbedding:
        return TokenEmbedding(settings.hidden, settings.vocabulary)

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        attention = PreNorm(rms_norm("attn_norm", settings), self.attention(settings, layer, tensors))
        return attention, self.feed_forward(settings, tensors)

    def output(self, settings: Hyperparameters, is_tied: bool) -> OutputLayer:
        projection = OutputProjection(settings.hidden, settings.vocabulary, is_tied)
        return OutputLayer(rms_norm("output_norm", settings), projection)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        return self.grouped_query_attention(settings, layer, tensors)

    def grouped_query_attention(
        self, settings: Hyperparameters, layer: int, tensors: BlockTensors
    ) -> GroupedQueryAttention:
        biases = [name for name in (*QKV_BIASES, *OUTPUT_BIAS) if self._has((name,), tensors)]
        return replace(
            settings.attention(layer),
            norms=HeadNorms(settings.norm_epsilon) if self._has(HEAD_NORMS, tensors) else None,
            biased=frozenset(name.removesuffix(".bias") for name in biases),
            has_sinks=self._has(SINKS, tensors),
        )

    def feed_forward(self, settings: Hyperparameters, tensors: BlockTensors) -> PreNorm | MixtureOfExperts:
        hidden = settings.hidden
        norm = rms_norm("ffn_norm", settings)
        routing = self.routing(settings)  # A dense model's file may have these keys too, and they count as read.
        if not settings.experts or "ffn_up.weight" in tensors:
            return PreNorm(norm, DenseFeedForward(hidden, columns_in(tensors, "ffn_up")))

        router = Router(
            hidden,
            settings.experts,
            routing,
            has_bias=self._has(ROUTER_BIAS, tensors),
            has_preferences=self._has(PREFERENCES, tensors),
        )
        shared = None
        if self._has(SHARED_EXPERT, tensors):
            width = columns_in(tensors, "ffn_up_shexp")
            is_gated = self._has(SHARED_EXPERT_GATE, tensors)
            shared = DenseFeedForward(hidden, width, is_shared_expert=True, has_sigmoid_gate=is_gated)
        return MixtureOfExperts(norm, router, self.routed_experts(settings, tensors), shared)

    def routing(self, settings: Hyperparameters) -> Routing:
        return settings.routing(self.normalises_routes)

    def routed_experts(self, settings: Hyperparameters, tensors: BlockTensors) -> RoutedExperts:
        width = settings.expert_width() or columns_in(tensors, "ffn_up_exps")
        return RoutedExperts(settings.hidden, settings.experts, width, has_biases=self._has(EXPERT_BIASES, tensors))

    def _has(self, names: tuple[str, ...], tensors: BlockTensors) -> bool:
        return any(name in self.needs or (name in self.allows and name in tensors) for name in names)


def rms_norm(stem: str, settings: Hyperparameters) -> RmsNorm:
    return RmsNorm(stem, settings.hidden, settings.norm_epsilon)


def columns_in(tensors: BlockTensors, stem: str) -> int:
    """Returns 0 for a matrix that is missing, which the check of shapes then reports."""
    matrix = tensors.get(f"{stem}.weight")
    return matrix.columns if matrix else 0


def take(tensors: BlockTensors, name: str, shape: tuple[int, ...], unless: tuple[str, ...] = ()) -> Tensor | None:
    """Removes a tensor, if the block has it in that shape, and has none of the tensors that it would replace."""
    if name not in tensors or tensors[name].shape != shape or any(other in tensors for other in unless):
        return None
    return tensors.pop(name)
