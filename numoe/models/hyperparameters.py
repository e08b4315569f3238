"""The settings that most families share, from either format. A family reads its own from `keys`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from numoe.checkpoint.files import read_json
from numoe.checkpoint.gguf_file import Array
from numoe.checkpoint.settings import Settings, unsupported
from numoe.errors import InputError
from numoe.graph.parameters import Rope, Routing, Scoring
from numoe.graph.weights import Tensors
from numoe.models.bounds import bounded
from numoe.models.rope import Scaling, folder_rope_section, folder_scaling, gguf_scaling, make_rope
from numoe.models.sublayers.attention import GroupedQueryAttention

T = TypeVar("T")

_SCORINGS = {1: Scoring.SOFTMAX, 2: Scoring.SIGMOID, 4: Scoring.ROOT_SOFTPLUS}
_FOLDER_SCORINGS = {"softmax": Scoring.SOFTMAX, "sigmoid": Scoring.SIGMOID, "sqrtsoftplus": Scoring.ROOT_SOFTPLUS}
_QUANTISATIONS = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")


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

    def key(self, in_gguf: str, in_folder: str) -> str:
        return in_gguf if isinstance(self, GgufHyperparameters) else in_folder

    def get(self, in_gguf: str, in_folder: str, kind: type[T], default: T | None = None) -> T:
        """Reads a setting that each format has under a key of its own."""
        return self.keys.get(self.key(in_gguf, in_folder), kind, default)

    def items(self, key: str) -> Sequence[Any] | None:
        """Returns None if the key has no list."""
        value = self.keys.unchecked(key)
        if isinstance(value, Array):
            return value.numbers()
        return value if isinstance(value, list) else None

    def of_block(self, key: str, layer: int, kind: type[T], default: T | None = None) -> T:
        """Reads a key that has either one value for all blocks, or a list with one for each. A flag counts as a number.

        A list may leave out the blocks that predict later tokens, which then take its last value.
        """
        items = self.items(key)
        if items is None:
            return self.keys.get(key, kind, default)
        if len(items) >= self.layers:
            item = items[min(layer, len(items) - 1)]
            value = self.keys.checked(key, int(item) if type(item) is bool else item, kind)
            value = default if value is None else value
            if value is not None:
                return value
        raise InputError(f"{self.where}: {key} should have a value for each of the {self.layers} blocks.")

    @abstractmethod
    def attention_by_pattern(self, layer: int) -> GroupedQueryAttention:
        """This is `attention`, for a family whose files say which blocks have a window."""

    @abstractmethod
    def attention(self, layer: int) -> GroupedQueryAttention:
        """Returns the layer's attention, with no norms, biases or sinks."""

    @abstractmethod
    def routing(self, normalises: bool, scoring: Scoring) -> Routing:
        """The arguments hold unless the file says otherwise."""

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
        layer_norm_epsilon = keys.optional("attention.layer_norm_epsilon", float)
        self.norm_epsilon = keys.get("attention.layer_norm_rms_epsilon", float, layer_norm_epsilon)
        self.experts = bounded("experts", keys.get("expert_count", int, 0), self.where)
        self.rope_divisors = "rope_freqs.weight" if "rope_freqs.weight" in tensors else None
        self._has_adjacent_rope = has_adjacent_rope
        self._has_preferences = any(name.endswith(".exp_probs_b.bias") for name in tensors)

    def attention(self, layer: int) -> GroupedQueryAttention:
        keys = self.keys
        heads = bounded("heads", self.of_block("attention.head_count", layer, int), self.where)
        head_size = keys.get("attention.key_length", int, self.hidden // heads)
        rotated = keys.get("rope.dimension_count", int, head_size)
        base = keys.get("rope.freq_base", float, 10000.0)
        rope = make_rope(rotated, base, self._has_adjacent_rope, gguf_scaling(keys), self.where)
        return GroupedQueryAttention(
            self.hidden,
            heads,
            kv_heads=self.of_block("attention.head_count_kv", layer, int, heads),
            head_size=head_size,
            rope=replace(rope, divisors=self.rope_divisors),
            scale=max(1, head_size) ** -0.5,
        )

    def routing(self, normalises: bool, scoring: Scoring) -> Routing:
        keys = self.keys
        gating = keys.optional("expert_gating_func", int)
        if gating and gating not in _SCORINGS:
            raise unsupported(self.where, f"the gating function {gating}")
        if gating:
            scoring = _SCORINGS[gating]
        elif self._has_preferences and scoring == Scoring.SOFTMAX:
            scoring = Scoring.SIGMOID  # Early GLM files do not name their gating. No softmax router has preferences.
        return Routing(
            top_k=keys.get("expert_used_count", int) if self.experts else 0,
            normalise=keys.get("expert_weights_norm", bool, normalises),
            scoring=scoring,
            scale=keys.optional("expert_weights_scale", float) or 1.0,
            groups=keys.optional("expert_group_count", int) or 1,
            used_groups=keys.optional("expert_group_used_count", int) or 1,
        )

    def expert_width(self) -> int | None:
        return None  # Files often leave it out of their keys.

    def window(self, layer: int) -> int:
        """Only families that have a pattern of sliding blocks ask for this."""
        window = self.keys.get("attention.sliding_window", int)
        slides = self.of_block("attention.sliding_window_pattern", layer, int)
        if slides not in (0, 1) or (slides and not window):
            raise unsupported(self.where, "a sliding window that lacks its length, or a flag for each block")
        return window if slides else 0

    def attention_by_pattern(self, layer: int) -> GroupedQueryAttention:
        """Sliding blocks may have sizes and a rope of their own, and their rope is not scaled."""
        keys = self.keys
        full = self.attention(layer)
        # These are read for every block, so that no key counts as unknown in a model that has no sliding block.
        head_size = keys.get("attention.key_length_swa", int, full.head_size)
        value_size = keys.optional("attention.value_length_swa", int)
        rotated = keys.get("rope.dimension_count_swa", int, keys.get("rope.dimension_count", int, head_size))
        base = keys.get("rope.freq_base_swa", float, 10000.0)
        full_value_size = keys.get("attention.value_length", int, full.head_size)
        window = self.window(layer)
        if not window:
            return full.with_value_size(full_value_size)
        rope = make_rope(rotated, base, self._has_adjacent_rope, Scaling("default"), self.where)
        sliding = replace(full, head_size=head_size, rope=rope, scale=max(1, head_size) ** -0.5, window=window)
        usual_value_size = full_value_size if head_size == full.head_size else head_size
        return sliding.with_value_size(value_size or usual_value_size)


class FolderHyperparameters(Hyperparameters):
    """These come from a Hugging Face folder's config.json."""

    def __init__(self, keys: Settings, layer_types: Collection[str]) -> None:
        """`layer_types` are those that the family has."""
        self.keys = keys
        self.rope_keys = keys.section(folder_rope_section(keys))
        self.quantization_keys = keys.section("quantization_config")
        self.layer_types = keys.optional("layer_types", list) or []
        self._refuse_unsupported(layer_types)
        self.layers = bounded("layers", keys.get("num_hidden_layers", int), self.where)
        self.has_extra_blocks = bool(keys.optional("num_nextn_predict_layers", int))
        self.hidden = keys.get("hidden_size", int)
        self.vocabulary = keys.get("vocab_size", int)
        self.context_length = keys.get("max_position_embeddings", int)
        self.norm_epsilon = keys.get("rms_norm_eps", float, 1e-6)
        counts = [keys.optional(name, int) or 0 for name in ("num_experts", "num_local_experts", "n_routed_experts")]
        self.experts = bounded("experts", next(filter(None, counts), 0), self.where)

    def attention(self, layer: int) -> GroupedQueryAttention:
        keys = self.keys
        heads = bounded("heads", self.of_block("num_attention_heads", layer, int), self.where)
        head_size = keys.optional("qk_rope_head_dim", int) or keys.optional("head_dim", int) or self.hidden // heads
        bounded("head_size", head_size, self.where)
        rope_keys = self.rope_keys
        layer_type: str = self.layer_types[layer] if layer < len(self.layer_types) else ""
        if rope_keys.optional(layer_type, dict) is not None:
            rope_keys = rope_keys.section(layer_type)
        return GroupedQueryAttention(
            self.hidden,
            heads,
            kv_heads=self.of_block("num_key_value_heads", layer, int, heads),
            head_size=head_size,
            rope=self.rope(rope_keys, head_size),
            scale=head_size**-0.5,
            window=self.window(layer),
        )

    def attention_by_pattern(self, layer: int) -> GroupedQueryAttention:
        attention = self.attention(layer)
        return attention.with_value_size(self.keys.get("v_head_dim", int, attention.head_size))

    def rope(self, rope_keys: Settings, head_size: int) -> Rope:
        def setting(key: str, default: float) -> float:
            """Older files have these keys at the top level."""
            return rope_keys.optional(key, float) or self.keys.get(key, float, default)

        fraction = setting("partial_rotary_factor", self.keys.get("rotary_dim", int, head_size) / head_size)
        rotated = bounded("head_size", int(head_size * fraction) if 0 < fraction <= 1 else 0, self.where)
        scaling = folder_scaling(rope_keys, self.context_length)
        return make_rope(rotated, setting("rope_theta", 10000.0), False, scaling, self.where)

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

    def routing(self, normalises: bool, scoring: Scoring) -> Routing:
        keys = self.keys
        named = keys.optional("scoring_func", str)
        if named and named not in _FOLDER_SCORINGS:
            raise unsupported(self.where, f"the scoring function {named!r:.40}")
        return Routing(
            scoring=_FOLDER_SCORINGS[named] if named else scoring,
            top_k=keys.get("num_experts_per_tok", int) if self.experts else 0,
            normalise=keys.get("norm_topk_prob", bool, normalises),
            scale=keys.get("routed_scaling_factor", float, 1.0),
            groups=keys.get("n_group", int, 1),
            used_groups=keys.get("topk_group", int, 1),
        )

    def expert_width(self) -> int:
        return self.keys.optional("moe_intermediate_size", int) or self.keys.get("intermediate_size", int)

    def _refuse_unsupported(self, layer_types: Collection[str]) -> None:
        activation = self.keys.get("hidden_act", str, "silu")
        if activation not in ("silu", "swish"):
            raise unsupported(self.where, f"the activation {activation!r:.40}")
        method = self.quantization_keys.optional("quant_method", str)
        if self.keys.optional("quantization_config", dict) and method not in _QUANTISATIONS:
            raise unsupported(self.where, f"a quantization_config of the method {method!r:.40}")
        if self.quantization_keys.optional("transform_config", dict):
            raise unsupported(self.where, "weights that were rotated before they were quantised")
        for layer_type in self.layer_types:
            if layer_type not in layer_types:
                raise unsupported(self.where, f"the layer type {layer_type!r:.40}")
        if self.keys.optional("clip_qkv", float):
            raise unsupported(self.where, "clip_qkv")


def read_folder_keys(path: Path) -> tuple[str, dict[str, Any]]:
    """Returns a config.json's model_type, and the settings of its language model."""
    values = read_json(path)
    whole = Settings(values, path)
    model_type = whole.get("model_type", str)
    return model_type, values | (whole.optional("text_config", dict) or {})
