"""The tests' tiny models, as seeds. `python -m fuzz.models` makes them, so that torch stays out of the fuzzer."""

import base64
import json
import logging
import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

WORK = Path(__file__).parent.parent / "build" / "fuzz"
MODELS = WORK / "models"


def tiny_models() -> Path:
    """Returns the models' folder, and first makes them if they are not there."""
    if not (MODELS / "made").exists():
        subprocess.run([sys.executable, "-m", __name__], check=True)
    return MODELS


def _variant(family: str, name: str, edit: Callable[[dict[str, Any]], None], **settings: Any) -> Path:
    """Copies a family's folder, edits its tensors, and adds the settings to its config."""
    safetensors = import_module("safetensors.torch")
    folder = shutil.copytree(MODELS / family, MODELS / name)
    tensors = safetensors.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _to_fp8(tensors: dict[str, Any]) -> None:
    torch = import_module("torch")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.ones([math.ceil(size / 32) for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)


def _to_mxfp4(tensors: dict[str, Any]) -> None:
    torch = import_module("torch")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, depth, width = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.zeros(count, width, depth // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.zeros(count, width, depth // 32, dtype=torch.uint8)


def _with_tiktoken(folder: Path) -> None:
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    (folder / "tokenizer.json").unlink()
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {"259": {"content": "[EOS]"}, "260": {"content": "<think>"}}
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _as_sentence_piece(writer: Any) -> None:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\u2581a"]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1, 1, 1])  # These are unknown, control, byte and normal tokens.
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])


def _make_image_encoders(folder: Path) -> None:
    vision = import_module("tests.support.tiny_vision")
    folder.mkdir()
    vision.save_qwen(folder, "qwen3vlmoe")
    vision.save_gemma(folder)
    shutil.copy(MODELS / "llama.gguf", folder)
    vision.write_idefics_mmproj(folder / "mmproj-llama.gguf", folder / "llama.gguf")


def _make() -> None:
    tiny = import_module("tests.support.tiny_models")
    logging.disable(logging.WARNING)  # The GGUF writer prints each value that is replaced.
    shutil.rmtree(MODELS, ignore_errors=True)
    MODELS.mkdir(parents=True)
    made = {family: tiny.save(family, MODELS).reference for family in tiny.FAMILIES}
    tiny.write_gguf(MODELS / "quantised.gguf", made["deepseek-v2"], "deepseek-v2", "Q8_0")
    tiny.write_gguf(MODELS / "sentence-piece.gguf", made["mixtral"], "mixtral", "Q4_0", _as_sentence_piece)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    _with_tiktoken(_variant("deepseek-v3", "fp8", _to_fp8, quantization_config=fp8))
    folder = _variant("gpt-oss", "mxfp4", _to_mxfp4, quantization_config={"quant_method": "mxfp4"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model.safetensors"}}))
    _make_image_encoders(MODELS / "vision")
    (MODELS / "made").touch()


if __name__ == "__main__":
    _make()
