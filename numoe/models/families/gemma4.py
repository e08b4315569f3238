"""Gemma 4: a norm on both sides of every branch, a dense network beside the experts, and two kinds of attention.

x += post_attention_norm(attention(attn_norm(x)))
dense = post_ffw_norm_1(network(ffn_norm(x)))
routed = post_ffw_norm_2(experts(pre_ffw_norm_2(x)))
x = (x + post_ffw_norm(dense + routed)) * layer_output_scale
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from numoe.checkpoint import recipes
from numoe.checkpoint.settings import Settings, unsupported
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import GEGLU, Activation, Rope, Routing
from numoe.graph.rows import Rows
from numoe.graph.weights import Tensors, Vector
from numoe.models.families.family import BlockTensors, Family, columns_in, rms_norm
from numoe.models.hyperparameters import FolderHyperparameters, GgufHyperparameters, Hyperparameters
from numoe.models.model import Block
from numoe.models.rope import Scaling, make_rope
from numoe.models.sublayers.attention import GroupedQueryAttention, HeadNorms
from numoe.models.sublayers.base import RESIDUAL, Layer, LayerTensors, Module, RmsNorm, Shapes, Sublayer, columns_of
from numoe.models.sublayers.feed_forward import DenseFeedForward, Router
from numoe.models.sublayers.vocabulary import OutputLayer, OutputProjection, TokenEmbedding
from numoe.plan import Shard

_FEED_FORWARD = "feed_forward"  # This value is the sum of the dense and the routed branch.
_ROUTER_SCALE = "ffn_gate_inp.scale"
_EXPERT_SCALES = "ffn_down_exps.scale"
_OUTPUT_SCALE = "layer_output_scale.weight"


@dataclass(frozen=True)
class NormedValuesAttention(GroupedQueryAttention):
    """Its values get an RMS norm that has no weight."""

    values_are_keys: bool = False  # The values are then the keys from before their norm and rope.

    def shapes(self) -> Shapes:
        shapes = super().shapes()
        if self.values_are_keys:
            del shapes["attn_v.weight"]
        return shapes

    def project(
        self, graph: GraphBuilder, tensors: LayerTensors, x: Rows, heads: range, kv_heads: range
    ) -> tuple[Rows, ...]:
        if self.values_are_keys:
            key_matrix = tensors.matrix("attn_k", columns_of(kv_heads, self.head_size))
            queries, keys = graph.project(x, tensors.matrix("attn_q", columns_of(heads, self.head_size)), key_matrix)
            values = keys
        else:
            queries, keys, values = super().project(graph, tensors, x, heads, kv_heads)
        assert self.norms
        return queries, keys, graph.norm_groups(values, self.head_size, self.norms.epsilon)


@dataclass(frozen=True)
class Sandwich(Sublayer):
    """Adds post_norm(module(pre_norm(residual))) to the value named `target`, which starts from zero."""

    pre_norm: RmsNorm
    module: Module
    post_norm: RmsNorm
    target: str

    def inputs(self, layer: Layer) -> list[Rows]:
        return [self.pre_norm.build(layer, layer.values[RESIDUAL])]

    def build(self, layer: Layer) -> None:
        partial_results = layer.run((self.module,), *self.inputs(layer))
        result = self.post_norm.build(layer, layer.graph.sum(partial_results))
        if self.target in layer.values:
            layer.graph.add(layer.values[self.target], result)
        else:
            layer.values[self.target] = result


@dataclass(frozen=True)
class RoutedSandwich(Sandwich):
    """The router has a norm of its own, and each expert's result has a scale."""

    router: Router

    def stage_shapes(self) -> Shapes:
        return {_ROUTER_SCALE: (self.router.hidden,), _EXPERT_SCALES: (self.router.experts,)}

    def inputs(self, layer: Layer) -> list[Rows]:
        prefix = layer.tensors.prefix
        router_input = layer.graph.norm(layer.values[RESIDUAL], prefix + _ROUTER_SCALE, self.pre_norm.epsilon)
        routes = self.router.build(layer, router_input)
        return [*super().inputs(layer), layer.graph.scale_routes(routes, Vector(prefix + _EXPERT_SCALES))]


@dataclass(frozen=True)
class JoinBranches(Sublayer):
    """residual += norm(feed_forward)"""

    norm: RmsNorm

    def build(self, layer: Layer) -> None:
        layer.graph.add(layer.values[RESIDUAL], self.norm.build(layer, layer.values.pop(_FEED_FORWARD)))


@dataclass(frozen=True)
class ScaleResidual(Sublayer):
    def stage_shapes(self) -> Shapes:
        return {_OUTPUT_SCALE: (1,)}

    def build(self, layer: Layer) -> None:
        layer.graph.scale(layer.values[RESIDUAL], Vector(layer.tensors.prefix + _OUTPUT_SCALE))


@dataclass(frozen=True)
class CappedProjection(OutputProjection):
    logit_limit: float

    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        return graph.soft_cap(super().build(graph, tensors, shard, inputs), self.logit_limit)


class Gemma4(Family):
    own_scales: ClassVar[tuple[str, ...]] = (_ROUTER_SCALE, _EXPERT_SCALES)
    synonyms: ClassVar[Mapping[str, str]] = {}  # Here post_attention_norm and ffn_norm are two tensors.

    def arrange_block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> None:
        """The router's input is also divided by the square root of its width, which goes into its norm's weight."""
        scale = tensors.get(_ROUTER_SCALE)
        if scale and scale.shape == (settings.hidden,):
            tensors[_ROUTER_SCALE] = recipes.mapped(scale, lambda values: values / math.sqrt(settings.hidden))

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        return TokenEmbedding(settings.hidden, settings.vocabulary, scale=math.sqrt(max(1, settings.hidden)))

    def block(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Block:
        def branch(pre_norm: str, module: Module, post_norm: str, target: str) -> Sandwich:
            return Sandwich(rms_norm(pre_norm, settings), module, rms_norm(post_norm, settings), target)

        attention = branch("attn_norm", self.attention(settings, layer, tensors), "post_attention_norm", RESIDUAL)
        dense = DenseFeedForward(settings.hidden, columns_in(tensors, "ffn_up"), activation=GEGLU)
        if not _has_experts(settings):
            return attention, branch("ffn_norm", dense, "post_ffw_norm", RESIDUAL), ScaleResidual()

        routed = RoutedSandwich(
            rms_norm("pre_ffw_norm_2", settings),
            self.routed_experts(settings, layer, tensors),
            rms_norm("post_ffw_norm_2", settings),
            _FEED_FORWARD,
            Router(settings.hidden, settings.experts, self.routing(settings)),
        )
        return (
            attention,
            branch("ffn_norm", dense, "post_ffw_norm_1", _FEED_FORWARD),
            routed,
            JoinBranches(rms_norm("post_ffw_norm", settings)),
            ScaleResidual(),
        )

    def attention(self, settings: Hyperparameters, layer: int, tensors: BlockTensors) -> Module:
        if isinstance(settings, GgufHyperparameters):
            return _gguf_attention(settings, layer, tensors)
        assert isinstance(settings, FolderHyperparameters)
        _refuse_unsupported(settings)
        return _folder_attention(settings, layer)

    def routing(self, settings: Hyperparameters) -> Routing:
        if isinstance(settings, FolderHyperparameters):
            return Routing(top_k=settings.keys.get("top_k_experts", int))
        return super().routing(settings)

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        return GEGLU

    def output(self, settings: Hyperparameters, is_tied: bool) -> OutputLayer:
        plain = super().output(settings, is_tied)
        limit = settings.keys.optional("final_logit_softcapping", float)
        if not limit:
            return plain
        return replace(plain, projection=CappedProjection(settings.hidden, settings.vocabulary, is_tied, limit))


def _has_experts(settings: Hyperparameters) -> bool:
    if isinstance(settings, FolderHyperparameters):
        return settings.keys.get("enable_moe_block", bool, False)
    return settings.experts > 0


def _gguf_attention(settings: GgufHyperparameters, layer: int, tensors: BlockTensors) -> NormedValuesAttention:
    plain = settings.attention_by_pattern(layer)
    if plain.value_size != plain.head_size:
        raise unsupported(settings.where, "keys and values of different sizes")
    return NormedValuesAttention(
        **vars(replace(plain, scale=1.0, norms=HeadNorms(settings.norm_epsilon))),
        values_are_keys=tensors.keys().isdisjoint({"attn_v.weight", "attn_qkv.weight"}),
    )


def _folder_attention(settings: FolderHyperparameters, layer: int) -> NormedValuesAttention:
    keys = settings.keys
    if len(settings.layer_types) < settings.layers or "linear_attention" in settings.layer_types:
        raise unsupported(keys.where, "layer_types that do not give each block full or sliding attention")
    window = settings.window(layer)
    values_are_keys = not window and keys.get("attention_k_eq_v", bool, False)
    head_size = keys.get("head_dim", int)
    kv_heads = keys.get("num_key_value_heads", int)
    # Some files give the sizes of all full blocks under keys of their own, and others list them block by block.
    if not window:
        head_size = keys.get("global_head_dim", int, head_size)
    if values_are_keys:
        kv_heads = keys.get("num_global_key_value_heads", int, kv_heads)
    own = _block_config(settings, layer)
    head_size = own.get("head_dim", int, head_size)
    return NormedValuesAttention(
        settings.hidden,
        heads=keys.get("num_attention_heads", int),
        kv_heads=own.get("num_key_value_heads", int, kv_heads),
        head_size=head_size,
        rope=_folder_rope(settings, settings.layer_types[layer], head_size),
        scale=1.0,
        window=window,
        norms=HeadNorms(settings.norm_epsilon),
        values_are_keys=values_are_keys,
    )


def _block_config(settings: FolderHyperparameters, layer: int) -> Settings:
    """Some files pad a block's number with zeros, to the length of the last block's."""
    per_layer = settings.keys.section("per_layer_config")
    if per_layer.optional(str(layer), dict):
        return per_layer.section(str(layer))
    digits = len(str(settings.layers - 1))
    return per_layer.section(f"{layer:0{digits}}")


def _folder_rope(settings: FolderHyperparameters, layer_type: str, head_size: int) -> Rope:
    """A proportional rope has the frequencies of the whole head, but only its fastest pairs turn."""
    keys = settings.rope_keys.section(layer_type)
    kind = keys.get("rope_type", str, "default")
    if kind not in ("default", "proportional") or keys.get("factor", float, 1.0) != 1:
        raise unsupported(keys.where, f"the rope scaling {kind!r:.40}")
    rope = make_rope(head_size, keys.get("rope_theta", float), False, Scaling("default"), keys.where)
    fraction = keys.get("partial_rotary_factor", float, 1.0) if kind == "proportional" else 1.0
    if not 0 <= fraction <= 1:
        raise unsupported(keys.where, f"a partial_rotary_factor of {fraction}")
    turning = int(fraction * len(rope.frequencies))
    resting = len(rope.frequencies) - turning
    return replace(rope, frequencies=rope.frequencies[:turning] + (0.0,) * resting)


def _refuse_unsupported(settings: FolderHyperparameters) -> None:
    keys = settings.keys
    activation = keys.get("hidden_activation", str, "gelu_pytorch_tanh")
    if activation != "gelu_pytorch_tanh":
        raise unsupported(keys.where, f"the activation {activation!r:.40}")
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if keys.optional(key, int):
            raise unsupported(keys.where, key)
    if keys.optional("use_bidirectional_attention", str) == "all":
        raise unsupported(keys.where, "attention that is not causal")


FAMILY = Gemma4(
    "gemma4",
    ("gemma4", "gemma4_text"),
    folder_names={
        "post_attention_layernorm": "post_attention_norm.weight",
        "pre_feedforward_layernorm": "ffn_norm.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2.weight",
        "post_feedforward_layernorm": "post_ffw_norm.weight",
        "post_feedforward_layernorm_1": "post_ffw_norm_1.weight",
        "post_feedforward_layernorm_2": "post_ffw_norm_2.weight",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "router.proj": "ffn_gate_inp.weight",
        "router.scale": _ROUTER_SCALE,
        "router.per_expert_scale": _EXPERT_SCALES,
        "layer_scalar": _OUTPUT_SCALE,
    },
)
