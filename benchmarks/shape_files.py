"""Writes GGUF files with real models' shapes and random weights. They say nothing sensible, and are for speed."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.shape_blocks import ByBlock, GgmlType, TensorShape
from benchmarks.shapes import SHAPES

_CODE_DEVIATIONS = {GgmlType.Q4_0: 4.6, GgmlType.Q8_0: 74, GgmlType.MXFP4: 3}  # Those of uniformly random codes.


def _deviation_of(tensor: TensorShape) -> float:
    """Makes a matrix's outputs about as large as its inputs, which keeps the routing spread out."""
    if "token_embd" in tensor.name:
        return 1
    gain = 0.3 if "attn_output" in tensor.name else 0.9
    return float(gain * tensor.shape[-1] ** -0.5)


def _random_data(rng: np.random.Generator, tensor: TensorShape, experts: int) -> np.ndarray:
    if tensor.type == GgmlType.I32:  # It has each token's experts.
        tokens, top_k = tensor.shape
        return rng.random((tokens, experts), np.float32).argsort()[:, :top_k].astype(np.int32)
    if tensor.name.endswith("ssm_a"):  # It is the logarithm of a decay.
        return -rng.uniform(0.01, 1, tensor.shape).astype(np.float32)
    if any(word in tensor.name for word in ("norm", "scale", "rope_freqs")):
        return np.ones(tensor.shape, np.float32)
    if tensor.type == GgmlType.F32:
        return rng.normal(0, 0.02, tensor.shape).astype(np.float32)

    deviation = _deviation_of(tensor)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
    count = math.prod(tensor.shape) // block_weights
    blocks = rng.integers(0, 256, (count, block_bytes), np.uint8)
    if tensor.type == GgmlType.MXFP4:  # Its scale is a bare exponent.
        blocks[:, 0] = 127 + round(math.log2(deviation / _CODE_DEVIATIONS[tensor.type]))
    else:  # The scales' random signs centre the weights.
        deviations = rng.uniform(0.5, 1.5, count) * rng.choice([-deviation, deviation], count)
        scales = deviations / _CODE_DEVIATIONS[tensor.type]
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(count, 2)
    return blocks


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    types = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), types.ARRAY, types.UINT64)
    else:
        writer.add_key_value(key, value, types.UINT32 if type(value) is int else types.get_type(value))


def write_shape(
    path: Path, name: str, layers: int, add_tokenizer: Callable[[gguf.GGUFWriter, int], None], has_weights: bool = True
) -> None:
    """Without weights, the file has a hole where they would be."""
    model = SHAPES[name]
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_name(f"{name}-shape-{layers}-layers-random")
    metadata = {**model.metadata_for(layers), "block_count": layers}
    for key, value in metadata.items():
        _add_key(writer, f"{model.architecture}.{key}", list(value[:layers]) if isinstance(value, ByBlock) else value)
    add_tokenizer(writer, model.vocabulary)
    tensors = list(model.tensors(layers))
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    if has_weights:
        rng = np.random.default_rng(0)
        for tensor in tensors:
            writer.write_tensor_data(_random_data(rng, tensor, metadata.get("expert_count", 0)))
        writer.close()
    else:
        writer.close()
        hole = sum(tensor.size + writer.data_alignment for tensor in tensors)
        with open(path, "ab") as file:
            file.truncate(file.tell() + hole)
