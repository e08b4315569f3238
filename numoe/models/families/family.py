"""The plain Llama or Mixtral, whose methods a family overrides where it differs."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.tensor import Tensor
from numoe.graph.parameters import SWIGLU, Activation, ActivationKind, Routing, Scoring
from numoe.graph.weights import Tensors
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import Block, Diffusion
from numoe.models.sublayers.attention import GroupedQueryAttention, HeadNorms
from numoe.models.sublayers.base import Branch, Reader, RmsNorm, Sublayer
from numoe.models.sublayers.feed_forward import DenseFeedForward, MixtureOfExperts, RoutedExperts, Router
from numoe.models.sublayers.residual import PreNorm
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
    normalises_routes: bool = True  # This and `scoring` hold unless the file says otherwise.
    scoring: Scoring = Scoring.SOFTMAX
    # These are GGUF's names for a block's tensors in a Hugging Face folder, where the usual ones do not hold.
    folder_names: Mapping[str, str] = field(default_factory=dict)

    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention", "linear_attention")
    own_scales: ClassVar[tuple[str, ...]] = ()  # Sublayers apply these, although they are named like a matrix's scale.
    # Some files have other names for the tensors of a block.
    synonyms: ClassVar[Mapping[str, str]] = {
        "post_attention_norm.weight": "ffn_norm.weight",
        "attn_sinks": "attn_sinks.weight",
        "ssm_a": "ssm_a.weight",
        "ssm_d": "ssm_d.weight",
        "ssm_dt.bias": "ssm_dt.weight",
    }

    # These methods bring settings and tensors into the form that the sublayers name.

    def usual_config(self, keys: Settings) -> dict[str, Any]:
        """Returns settings of a config.json under the usual keys, where this family has keys of its own for them."""
        return {}

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """A tensor that makes no sense is left as it is, for the check of shapes to report."""

    def arrange_ends(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        """Does what `arrange_block` does, for the tensors outside the blocks."""

    # These methods describe the model.

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        """`tensors` has all the model's tensors, by their full names."""
        return TokenEmbedding(settings.hidden, settings.vocabulary)

    def diffusion(self, settings: Hyperparameters) -> Diffusion | None:
        return None

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        return (
            self.sublayer(settings, "attn", self.attention(settings, layer, tensors)),
            self.sublayer(settings, "ffn", self.feed_forward(settings, layer, tensors)),
        )

    def sublayer(self, settings: Hyperparameters, stem: str, branch: Branch) -> Sublayer:
        """Joins a branch to the residual stream."""
        return PreNorm(rms_norm(f"{stem}_norm", settings), branch)

    def output(self, settings: Hyperparameters, is_tied: bool) -> OutputLayer:
        projection = OutputProjection(settings.hidden, settings.vocabulary, is_tied)
        return OutputLayer(self.output_reader(settings), projection)

    def output_reader(self, settings: Hyperparameters) -> Reader:
        return rms_norm("output_norm", settings)

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        return self.with_options(settings.attention(layer), settings, tensors)

    def with_options(
        self, attention: GroupedQueryAttention, settings: Hyperparameters, tensors: BlockTensors
    ) -> GroupedQueryAttention:
        """Gives the attention the norms, biases and sinks that the family or the block has."""
        names = set(tensors)
        if "attn_qkv.bias" in names:  # This stack will be cut into the three biases.
            names.update(QKV_BIASES)
        biases = [name for name in (*QKV_BIASES, *OUTPUT_BIAS) if self._has((name,), names)]
        return replace(
            attention,
            norms=HeadNorms(settings.norm_epsilon) if self._has(HEAD_NORMS, names) else None,
            biased=frozenset(name.removesuffix(".bias") for name in biases),
            has_sinks=self._has(SINKS, names),
        )

    def feed_forward(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Branch:
        self.routing(settings)  # A dense model's file may have these keys too, and they count as read.
        if not settings.experts or "ffn_up.weight" in tensors:
            activation = self.activation(settings, layer, is_routed=False)
            return DenseFeedForward(settings.hidden, columns_in(tensors, "ffn_up"), activation=activation)
        return self.mixture(settings, layer, tensors)

    def mixture(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> MixtureOfExperts:
        router = Router(
            settings.hidden,
            settings.experts,
            self.routing(settings),
            has_bias=self._has(ROUTER_BIAS, tensors),
            has_preferences=self._has(PREFERENCES, tensors),
        )
        shared = None
        if self._has(SHARED_EXPERT, tensors):
            shared = DenseFeedForward(
                settings.hidden,
                columns_in(tensors, "ffn_up_shexp"),
                is_shared_expert=True,
                has_sigmoid_gate=self._has(SHARED_EXPERT_GATE, tensors),
                activation=self.activation(settings, layer, is_routed=False),
            )
        return MixtureOfExperts(router, shared, self.routed_experts(settings, layer, tensors))

    def routing(self, settings: Hyperparameters) -> Routing:
        return settings.routing(self.normalises_routes, self.scoring)

    def routed_experts(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> RoutedExperts:
        return RoutedExperts(
            settings.hidden,
            settings.experts,
            width=settings.expert_width() or columns_in(tensors, "ffn_up_exps"),
            has_biases=self._has(EXPERT_BIASES, tensors),
            activation=self.activation(settings, layer, is_routed=True),
        )

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        return SWIGLU

    def _has(self, names: tuple[str, ...], present: Container[str]) -> bool:
        """Says whether a block uses these tensors: the family needs them, or allows them and they are present."""
        return any(name in self.needs or (name in self.allows and name in present) for name in names)


def rms_norm(stem: str, settings: Hyperparameters) -> RmsNorm:
    return RmsNorm(stem, settings.hidden, settings.norm_epsilon)


def columns_in(tensors: Mapping[str, Tensor], stem: str) -> int:
    """Returns 0 for a matrix that is missing, which the check of shapes then reports."""
    matrix = tensors.get(f"{stem}.weight")
    return matrix.columns if matrix else 0


def take(tensors: BlockTensors, name: str, shape: tuple[int, ...], unless: tuple[str, ...] = ()) -> Tensor | None:
    """Removes a tensor, if the block has it in that shape, and has none of the tensors that it would replace."""
    if name not in tensors or tensors[name].shape != shape or any(other in tensors for other in unless):
        return None
    return tensors.pop(name)


def rearrange(tensors: dict[str, Tensor], names: Iterable[str], change: Callable[[Tensor], Tensor]) -> None:
    """Changes those of the named tensors that are there."""
    for name in tensors.keys() & set(names):
        tensors[name] = change(tensors[name])


def plus_one(weight: Tensor) -> Tensor:
    """Some folders have the weights of a norm as their distance from 1."""
    return recipes.mapped(weight, lambda values: values + 1)


def rates_from_logarithms(logarithms: Tensor) -> Tensor:
    def negated_exponentials(values: Any) -> Any:
        import numpy as np

        return -np.exp(values)

    return recipes.mapped(logarithms, negated_exponentials)


def limited(kind: ActivationKind, limit: float) -> Activation:
    """A limit of 0 means that there is none."""
    return Activation(kind, limit) if limit else SWIGLU
