"""Weights whose codes are recoded while loading, or whose scales are tensors of their own."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.safetensors_file import read_weights
from numoe.checkpoint.scales import with_folder_scales
from numoe.errors import InputError
from numoe.models.reading import open_model
from tests.numoe.models.test_families import LLAMA_SCORES, resave
from tests.numoe.models.test_models import ROUNDED, TOKENS, assert_matches, distance, without_a_choice
from tests.support.llama_cpp import run_llama
from tests.support.processes import serving
from tests.support.tiny_gguf import write_gguf

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
NUMBERS = {"NVFP4": 40, "Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def random_fp8(rng, shape):
    return torch.tensor(rng.uniform(20, 60, shape)).to(torch.float8_e4m3fn)


def encoded(rng, kind, shape):
    """Returns random bytes for each column, and the weights that they stand for."""
    count = np.prod(shape)
    if kind == "F8_E4M3":
        codes = torch.tensor(rng.normal(0, 50, shape)).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8).numpy(), codes.float().numpy()
    if kind == "NVFP4":
        blocks = rng.integers(0, 256, (count // 64, 36), np.uint8)
        blocks[:, :4] = random_fp8(rng, (len(blocks), 4)).view(torch.uint8)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    else:
        blocks = rng.integers(0, 256, (count // (128 if kind == "Q1_0" else 64), 18), np.uint8)
        halves = (rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))).astype(np.float16)
        blocks[:, :2] = halves.view(np.uint8)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        values = halves * (2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1)
    return blocks.reshape(*shape[:-1], -1), values.reshape(shape)


def write_recoded(path, kind):
    """Returns the model that the file holds. Its shared experts and its routed ones have the type, with scales."""
    rng = np.random.default_rng(0)
    model = without_a_choice("qwen2moe", **SIZES)
    stored = {}

    def replace(stem, parameter):
        raw, values = encoded(rng, kind, parameter.shape)
        factors = rng.uniform(0.05, 0.1, (*parameter.shape[:-2], 1, 1)) / values.std()
        parameter.copy_(torch.tensor(values * factors))
        stored[stem] = raw, factors.astype(np.float32).ravel()

    for layer, block in enumerate(model.model.layers):
        experts = block.mlp.experts
        gates, ups = experts.gate_up_proj.data.chunk(2, dim=1)
        for projection, routed in (("gate", gates), ("up", ups), ("down", experts.down_proj.data)):
            replace(f"blk.{layer}.ffn_{projection}_exps", routed)
        replace(f"blk.{layer}.ffn_up_shexp", block.mlp.shared_expert.up_proj.weight.data)

    def remove_floats(tensors):
        for stem in stored:
            del tensors[f"{stem}.weight"]

    def add_codes(out):
        for stem, (raw, factors) in stored.items():
            # The gguf package lacks some of these types, so it is given plain bytes and then told their type.
            out.add_tensor(f"{stem}.weight", raw.view(np.int8))
            entry = out.tensors[-1][f"{stem}.weight"]
            entry.dtype, entry.shape = NUMBERS[kind], (*raw.shape[:-1], 128)
            out.add_tensor(f"{stem}.scale", factors)
            out.add_tensor(f"{stem}.input_scale", np.ones_like(factors))

    write_gguf(path, model, "qwen2moe", edit_keys=add_codes, edit_tensors=remove_floats)
    return model


@pytest.mark.parametrize(
    ("kind", "held_as"), [("NVFP4", "FP4_H"), ("Q1_0", "Q2_H"), ("Q2_0", "Q2_H"), ("F8_E4M3", "Q8_0")]
)
def test_gguf_types_with_their_scales(tmp_path, kind, held_as):
    model = write_recoded(tmp_path / "m.gguf", kind)
    tensor = open_model(tmp_path / "m.gguf").checkpoint.tensors["blk.1.ffn_down_exps.weight"]
    assert tensor.held_as.name == held_as
    expected = model.model.layers[1].mlp.experts.down_proj.data[3, 5:40]
    np.testing.assert_allclose(float_columns(tensor, 3, range(5, 40)), expected, rtol=2**-8)
    with serving("-m", tmp_path / "m.gguf", "--cpu-workers", 2, "--split", "width") as server:
        assert_matches(server.client, model, ROUNDED)


@pytest.mark.parametrize("kind", ["NVFP4", "Q1_0", "Q2_0"])
def test_llama_cpp_reads_those_types_alike(tmp_path, kind):
    model = write_recoded(tmp_path / "m.gguf", kind)
    scores = run_llama(LLAMA_SCORES, {"files": {kind: str(tmp_path / "m.gguf")}, "tokens": TOKENS})
    assert distance(scores[kind], model) < ROUNDED


def joined(folder, tensors, block=None):
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    ((name, tensor),) = with_folder_scales(read_weights(folder), folder, block).items()
    assert name == "m.weight"
    return float_columns(tensor, 0, range(3, tensor.columns))


def paired(codes):
    return torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("weight_scale", (), torch.float32),
        ("weight_scale", (160, 1), torch.bfloat16),
        ("weight_scale", (160,), torch.float32),
        ("weight_scale", (160, 8), torch.float8_e8m0fnu),
        ("weight_scale_inv", (2, 2), torch.float8_e8m0fnu),
        ("scale", (2, 2), torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_each_scaling_of_fp8(tmp_path, name, shape, dtype):
    rng = np.random.default_rng(0)
    codes = random_fp8(rng, (160, 256))
    scales = np.array(2.0 ** rng.integers(-9, 0, shape), np.float32)
    grid = scales.reshape(shape[0] if shape else 1, -1)
    spread = np.kron(grid, np.ones((128 if len(grid) == 2 else 160 // len(grid), 256 // grid.shape[1])))[:160]
    tensors = {"m.weight": codes, f"m.{name}": torch.tensor(scales).to(dtype), "m.input_scale": torch.ones(())}
    np.testing.assert_array_equal(joined(tmp_path, tensors), (codes.float().numpy() * spread)[3:])


@pytest.mark.parametrize(
    ("name", "factor_name", "factor"),
    [("weight", "weight_scale_2", 1e-3), ("weight_packed", "weight_global_scale", 1e3)],
)
def test_nvfp4_in_a_folder(tmp_path, name, factor_name, factor):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (40, 96), np.uint8), random_fp8(rng, (40, 6))
    tensors = {f"m.{name}": paired(codes), "m.weight_scale": scales, f"m.{factor_name}": torch.tensor(factor)}
    expected = FP4[codes] * scales.float().numpy().repeat(16, axis=1) * 1e-3
    np.testing.assert_allclose(joined(tmp_path, tensors), expected[3:], rtol=2**-11)


def test_deepseeks_fp4_in_a_folder(tmp_path):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (40, 96), np.uint8), 2.0 ** rng.integers(-9, 0, (40, 3))
    tensors = {"m.weight": paired(codes).view(torch.int8), "m.scale": torch.tensor(scales).to(torch.float8_e8m0fnu)}
    np.testing.assert_array_equal(joined(tmp_path, tensors), (FP4[codes] * scales.repeat(32, axis=1))[3:])


@pytest.mark.parametrize("scales", [torch.ones(3, 5), torch.ones(40, 1, dtype=torch.int32)], ids=["shape", "type"])
def test_scales_that_do_not_fit_are_refused(tmp_path, scales):
    with pytest.raises(InputError, match="do not fit"):
        joined(tmp_path, {"m.weight": random_fp8(np.random.default_rng(0), (40, 96)), "m.weight_scale": scales})


def test_a_folder_in_nvfp4_answers(tmp_path):
    def encode(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            columns, depth = tensors[name].shape
            codes, scales = rng.integers(0, 16, (columns, depth), np.uint8), random_fp8(rng, (columns, depth // 16))
            tensors |= {name: paired(codes), f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(1e-3)}
            plain[name] = torch.tensor(FP4[codes]) * scales.float().repeat_interleave(16, 1) * 1e-3

    rng, model, plain = np.random.default_rng(0), without_a_choice("qwen2moe"), {}
    resave(model, tmp_path / "fp4", encode, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    resave(model, tmp_path / "plain", lambda tensors: tensors.update(plain))
    with serving("-m", tmp_path / "fp4", "--quantize", "none") as server:
        assert_matches(server.client, type(model).from_pretrained(tmp_path / "plain"), ROUNDED)
