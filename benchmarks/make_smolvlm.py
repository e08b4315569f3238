"""Writes the trained SmolVLM-256M as GGUF files, laid out as published ones are.

python -m benchmarks.make_smolvlm text OUT.gguf   its language model, in Q8_0
python -m benchmarks.make_smolvlm TYPE OUT.gguf   its image encoder, in F16 or Q8_0
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.make_models import add_folder_tokenizer, pair_rotary_rows, read_bf16_safetensors

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _tensors(folder: Path, architecture: gguf.MODEL_ARCH, blocks: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields those that the architecture has, under its names."""
    names = gguf.get_tensor_name_map(architecture, blocks)
    for source, bits in read_bf16_safetensors(folder / "model.safetensors").items():
        is_text = "text_model" in source or "lm_head" in source
        if is_text == (architecture == gguf.MODEL_ARCH.LLAMA):
            name = names.get_name(source.replace("text_model.", ""), (".weight", ".bias"))
            assert name, source
            yield name, (bits.astype(np.uint32) << 16).view(np.float32)


def _add_tensor(writer: gguf.GGUFWriter, name: str, values: np.ndarray, kind: str) -> None:
    held = gguf.GGMLQuantizationType[kind if values.ndim == 2 and "position" not in name else "F32"]
    writer.add_tensor(name, gguf.quantize(values, held), raw_dtype=held)


def _add_language_model(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    text = config["text_config"]
    heads = {"attn_q": text["num_attention_heads"], "attn_k": text["num_key_value_heads"]}
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    end_token = json.loads((folder / "added_tokens.json").read_text())["<end_of_utterance>"]
    add_folder_tokenizer(writer, folder, text["vocab_size"], end_token)
    for name, values in _tensors(folder, gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"]):
        stem = name.split(".")[-2]
        _add_tensor(writer, name, pair_rotary_rows(values, heads[stem]) if stem in heads else values, "Q8_0")


def _add_encoder(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], kind: str) -> None:
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["size"]["longest_edge"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    for name, values in _tensors(folder, gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"]):
        _add_tensor(writer, name, values, kind)


def main() -> None:
    kind, path = sys.argv[1:]
    folder = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama" if kind == "text" else "clip")
    if kind == "text":
        _add_language_model(writer, folder, config)
    else:
        _add_encoder(writer, folder, config, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
