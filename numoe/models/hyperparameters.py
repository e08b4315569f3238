"""The settings that most families share, from either format. A family reads its own from `keys`."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from numoe.checkpoint.files import read_json
from numoe.checkpoint.gguf_file import Array
from numoe.checkpoint.settings import Settings, unsupported
from numoe.errors import InputError
from numoe.graph.parameters import Routing
from numoe.graph.weights import Tensors
from numoe.models.bounds import bounded
from numoe.models.rope import folder_scaling, gguf_scaling, make_rope
from numoe.models.sublayers.attention import GroupedQueryAttention

_SOFTMAX = 1
_SIGMOID = 2
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")


class Hyperparameters(ABC):
    keys: Settings
    layers: int
    has_extra_blocks: bool  # Further blocks predict later tokens. They are skipped.
    hidden: int
    vocabulary: int
    context_length: int
    norm_epsilon: float
    experts: int

    @property
    def where(self) -> Path:
        return self.keys.where

    @abstractmethod
    def attention(self, layer: int) -> GroupedQueryAttention:
        """Returns the layer's attention, with no norms, biases or sinks."""

    @abstractmethod
    def routing(self, normalises: bool) -> Routing:
        """`normalises` holds unless the file says otherwise."""

    @abstractmethod
    def expert_width(self) -> int | None:
        """Returns None if the tensors' shapes are to decide."""


class GgufHyperparameters(Hyperparameters):
    def __init__(self, keys: Settings, tensors: Tensors, has_adjacent_rope: bool) -> None:
        self.keys = keys
        extra_blocks = keys.get("nextn_predict_layers", int, 0)
        self.has_extra_blocks = extra_blocks > 0
        self.layers = bounded("layers", keys.get("block_count", int) - extra_blocks, self.where)
        self.hidden = keys.get("embedding_length", int)
        self.vocabulary = tensors["token_embd.weight"].shape[0]
        self.context_length = keys.get("context_length", int)
        self.norm_epsilon = keys.get("attention.layer_norm_rms_epsilon", float)
        self.experts = bounded("experts", keys.get("expert_count", int, 0), self.where)
        self.rope_divisors = "rope_freqs.weight" if "rope_freqs.weight" in tensors else None
        self._has_adjacent_rope = has_adjacent_rope
        self._has_preferences = any(name.endswith(".exp_probs_b.bias") for name in tensors)
        self._attention = cache(self._read_attention)

    def attention(self, layer: int) -> GroupedQueryAttention:
        return self._attention()

    def routing(self, normalises: bool) -> Routing:
        keys = self.keys
        # Early GLM files do not name their gating. Only sigmoid routers have preferences.
        gating = keys.optional("expert_gating_func", int) or (_SIGMOID if self._has_preferences else _SOFTMAX)
        if gating not in (_SOFTMAX, _SIGMOID):
            raise unsupported(self.where, f"the gating function {gating}")
        return Routing(
            top_k=keys.get("expert_used_count", int) if self.experts else 0,
            normalise=keys.get("expert_weights_norm", bool, normalises),
            is_sigmoid=gating == _SIGMOID,
            scale=keys.optional("expert_weights_scale", float) or 1.0,
            groups=keys.optional("expert_group_count", int) or 1,
            used_groups=keys.optional("expert_group_used_count", int) or 1,
        )

    def expert_width(self) -> int | None:
        return None  # Files often leave it out of their keys.

    def of_block(self, key: str, layer: int) -> int:
        """Reads a key that has either one whole number for all blocks, or a list with a number or a flag for each."""
        value = self.keys.unchecked(key)
        if not isinstance(value, Array):
            return self.keys.get(key, int)
        numbers = value.numbers()
        if len(numbers) < self.layers or not isinstance(numbers[layer], int):
            raise InputError(f"{self.where}: {key} should have a whole number for each of the {self.layers} blocks.")
        return int(numbers[layer])

    def _read_attention(self) -> GroupedQueryAttention:
        keys = self.keys
        heads = bounded("heads", keys.get("attention.head_count", int), self.where)
        head_size = keys.get("attention.key_length", int, self.hidden // heads)
        rotated = keys.get("rope.dimension_count", int, head_size)
        base = keys.get("rope.freq_base", float, 10000.0)
        rope = make_rope(rotated, base, self._has_adjacent_rope, gguf_scaling(keys), self.where)
        return GroupedQueryAttention(
            self.hidden,
            heads,
            kv_heads=keys.get("attention.head_count_kv", int, heads),
            head_size=head_size,
            rope=replace(rope, divisors=self.rope_divisors),
            scale=max(1, head_size) ** -0.5,
        )


class FolderHyperparameters(Hyperparameters):
    """These come from a Hugging Face folder's config.json."""

    def __init__(self, keys: Settings) -> None:
        self.keys = keys
        self.rope_keys = keys.section("rope_scaling" if keys.optional("rope_scaling", dict) else "rope_parameters")
        self.quantization_keys = keys.section("quantization_config")
        self.layer_types = keys.optional("layer_types", list) or []
        self._refuse_unsupported()
        self.layers = bounded("layers", keys.get("num_hidden_layers", int), self.where)
        self.has_extra_blocks = bool(keys.optional("num_nextn_predict_layers", int))
        self.hidden = keys.get("hidden_size", int)
        self.vocabulary = keys.get("vocab_size", int)
        self.context_length = keys.get("max_position_embeddings", int)
        self.norm_epsilon = keys.get("rms_norm_eps", float, 1e-6)
        counts = [keys.optional(name, int) or 0 for name in ("num_experts", "num_local_experts", "n_routed_experts")]
        self.experts = bounded("experts", next(filter(None, counts), 0), self.where)
        self._attention = cache(self._read_attention)

    def attention(self, layer: int) -> GroupedQueryAttention:
        return replace(self._attention(), window=self.window(layer))

    def window(self, layer: int) -> int:
        window = 0
        if self.keys.get("use_sliding_window", bool, True):
            window = self.keys.get("sliding_window", int, 0)
        if not self.layer_types:
            return window if layer >= self.keys.get("max_window_layers", int, 0) else 0
        if self.layer_types[layer : layer + 1] != ["sliding_attention"]:
            return 0
        if not window:
            raise InputError(f"{self.where} has blocks with a sliding window, but does not say its length.")
        return window

    def routing(self, normalises: bool) -> Routing:
        keys = self.keys
        return Routing(
            top_k=keys.get("num_experts_per_tok", int) if self.experts else 0,
            normalise=keys.get("norm_topk_prob", bool, normalises),
            scale=keys.get("routed_scaling_factor", float, 1.0),
            groups=keys.get("n_group", int, 1),
            used_groups=keys.get("topk_group", int, 1),
        )

    def expert_width(self) -> int:
        return self.keys.optional("moe_intermediate_size", int) or self.keys.get("intermediate_size", int)

    def _read_attention(self) -> GroupedQueryAttention:
        keys = self.keys
        heads = bounded("heads", keys.get("num_attention_heads", int), self.where)
        head_size = keys.optional("qk_rope_head_dim", int) or keys.get("head_dim", int, self.hidden // heads)
        bounded("head_size", head_size, self.where)
        fraction = self._rope_setting("partial_rotary_factor", keys.get("rotary_dim", int, head_size) / head_size)
        rotated = int(head_size * fraction) if 0 < fraction <= 1 else 0
        scaling = folder_scaling(self.rope_keys, self.context_length)
        return GroupedQueryAttention(
            self.hidden,
            heads,
            kv_heads=keys.get("num_key_value_heads", int, heads),
            head_size=head_size,
            rope=make_rope(rotated, self._rope_setting("rope_theta", 10000.0), False, scaling, self.where),
            scale=head_size**-0.5,
        )

    def _rope_setting(self, key: str, default: float) -> float:
        """Older files have it at the top."""
        return self.rope_keys.optional(key, float) or self.keys.get(key, float, default)

    def _refuse_unsupported(self) -> None:
        activation = self.keys.get("hidden_act", str, "silu")
        if activation not in ("silu", "swish"):
            raise unsupported(self.where, f"the activation {activation!r:.40}")
        method = self.quantization_keys.optional("quant_method", str)
        if self.keys.optional("quantization_config", dict) and method not in ("fp8", "mxfp4"):
            raise unsupported(self.where, f"a quantization_config of the method {method!r:.40}")
        for layer_type in self.layer_types:
            if layer_type not in _LAYER_TYPES:
                raise unsupported(self.where, f"the layer type {layer_type!r:.40}")
        if self.keys.optional("clip_qkv", float):
            raise unsupported(self.where, "clip_qkv")


def read_folder_keys(path: Path) -> tuple[str, dict[str, Any]]:
    """Returns a config.json's model_type, and the settings of its language model."""
    values = read_json(path)
    whole = Settings(values, path)
    model_type = whole.get("model_type", str)
    return model_type, values | (whole.optional("text_config", dict) or {})
