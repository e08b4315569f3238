"""Tiny random models that read images: as folders, and as GGUF files with an mmproj."""

import io
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from PIL import Image

from numoe.models.reading import open_model
from tests.numoe.models import test_gemma4
from tests.support import tiny_gguf, tiny_models, tiny_tokenizer

QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
GEMMA_TOKENS = ["<|image|>", "<|image>", "<image|>"]
ROW, BEFORE, AFTER = 3, 4, 5  # These are the ids of either model's three tokens.
PATCH = 16
HIDDEN = 144  # Its two heads have the published models' 72 values.
_SIZES = {"hidden_size": HIDDEN, "intermediate_size": 112, "patch_size": PATCH}

_QWEN_NAMES = {
    r"visual\.patch_embed\.proj": "v.patch_embd",
    r"visual\.pos_embed": "v.position_embd",
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"visual\.deepstack_merger_list\.1\.(?:linear_)?": "v.deepstack.2.",
    r"visual\.deepstack_merger_list\.0\.(?:linear_)?": "v.deepstack.0.",
    r"visual\.blocks\.(\d)\.norm": r"v.blk.\1.ln",
    r"visual\.blocks\.(\d)\.attn\.qkv": r"v.blk.\1.attn_qkv",
    r"visual\.blocks\.(\d)\.attn\.proj": r"v.blk.\1.attn_out",
    r"visual\.blocks\.(\d)\.mlp\.linear_fc1": r"v.blk.\1.ffn_up",
    r"visual\.blocks\.(\d)\.mlp\.linear_fc2": r"v.blk.\1.ffn_down",
}
_GEMMA_NAMES = {
    r"vision_tower\.std": "v.std",
    r"vision_tower\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
    r"embed_vision\.embedding_projection": "mm.input_projection",
    r"vision_tower\.encoder\.layers": "v.blk",
    r"self_attn\.o_proj\.linear": "attn_out",
    r"self_attn\.(.)_proj\.linear": r"attn_\1",
    r"self_attn\.(.)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj\.linear": r"ffn_\1",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}


@dataclass
class TinyVision:
    reference: torch.nn.Module
    processor: object
    folder: Path
    gguf: Path
    mmproj: Path

    def flags(self, form):
        files = ("-m", self.folder) if form == "folder" else ("-m", self.gguf, "--mmproj", self.mmproj)
        return (*files, "--quantize", "none")

    def logprobs(self, tokens, images):
        """Returns [position, token], from the model's own processor and forward pass."""
        inputs = dict(self.processor(images=[Image.open(io.BytesIO(data)) for data in images], return_tensors="pt"))
        inputs.pop("num_soft_tokens_per_image", None)
        ids = torch.tensor([list(tokens)])
        with torch.no_grad():
            logits = self.reference(input_ids=ids, mm_token_type_ids=(ids == ROW).int(), **inputs).logits
        return logits[0].log_softmax(-1).numpy()


def as_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def random_image(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 7, 3), np.uint8)
    return as_file(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def save_qwen(folder, family):
    text = tiny_models.make_model(family)
    text.config.rope_parameters.setdefault("mrope_section", [11, 11, 10])  # Published folders always say it.
    vision = _SIZES | {"depth": 3, "num_heads": 2, "num_position_embeddings": 36}
    vision |= {"out_hidden_size": text.config.hidden_size}
    if family == "qwen3vlmoe":
        vision["deepstack_visual_indexes"] = [0, 2]
    ids = {"image_token_id": ROW, "vision_start_token_id": BEFORE, "vision_end_token_id": AFTER, "video_token_id": 402}
    model = _joined(text, vision, ids)
    pixels = {"shortest_edge": 256 * 256, "longest_edge": 1 << 24}
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=PATCH, merge_size=2, size=pixels, image_mean=[0.4, 0.5, 0.6], image_std=[0.5, 0.4, 0.3]
    )
    tensors = _renamed(model, _QWEN_NAMES)
    kernel = tensors["v.patch_embd.weight"]
    tensors |= {"v.patch_embd.weight": kernel[:, :, 0], "v.patch_embd.weight.1": kernel[:, :, 1]}
    keys = {"spatial_merge_size": 2, "is_deepstack_layers": [family == "qwen3vlmoe" and i != 1 for i in range(3)]}
    with _control_tokens(QWEN_TOKENS):
        _save(folder / family, model, processor)
        path = tiny_gguf.write_gguf(folder / f"{family}.gguf", text, family)
    mmproj = _write_mmproj(folder / f"mmproj-{family}.gguf", "qwen3vl_merger", processor, keys, tensors)
    return TinyVision(model, processor, folder / family, path, mmproj)


def save_gemma(folder):
    text = test_gemma4.make_model(use_bidirectional_attention="vision")
    vision = _SIZES | {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 72}
    vision |= {"position_embedding_size": 900, "standardize": True}
    model = _joined(text, vision, {"image_token_id": ROW, "video_token_id": 402, "audio_token_id": 401})
    processor = transformers.Gemma4ImageProcessorPil()
    tensors = _renamed(model, _GEMMA_NAMES)
    by_pixel = tensors["v.patch_embd.weight"].reshape(HIDDEN, PATCH, PATCH, 3)
    tensors["v.patch_embd.weight"] = by_pixel.transpose(0, 3, 1, 2)
    with _control_tokens(GEMMA_TOKENS):
        _save(folder / "gemma4", model, processor)
        test_gemma4.write_gguf(folder / "gemma4.gguf", text)
    mmproj = _write_mmproj(folder / "mmproj-gemma4.gguf", "gemma4v", processor, {}, tensors)
    return TinyVision(model, processor, folder / "gemma4", folder / "gemma4.gguf", mmproj)


def write_idefics_mmproj(path, model_path, **changed_keys):
    """Writes an encoder whose weights are zeros, for tiles of 64 pixels."""
    tensors = {"v.patch_embd.weight": (HIDDEN, 3, PATCH, PATCH), "v.position_embd.weight": (16, HIDDEN)}
    tensors["mm.model.fc.weight"] = (open_model(model_path).embedding.hidden, 4 * HIDDEN)
    tensors |= dict.fromkeys(("v.patch_embd.bias", "v.post_ln.weight", "v.post_ln.bias"), (HIDDEN,))
    for block in range(3):
        for name in ("ln1", "ln2", "attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
            tensors[f"v.blk.{block}.{name}.weight"] = (HIDDEN,) if name.startswith("ln") else (HIDDEN, HIDDEN)
            tensors[f"v.blk.{block}.{name}.bias"] = (HIDDEN,)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in tensors.items()}
    keys = {"image_size": 64, "projector.scale_factor": 2} | changed_keys
    return _write_mmproj(path, "idefics3", transformers.Idefics3ImageProcessorPil(), keys, zeros)


def _joined(text, vision, ids):
    """Returns a model that has this language model, and a random encoder."""
    settings = {"text_config": text.config.to_dict(), "tie_word_embeddings": text.config.tie_word_embeddings}
    model_type = text.config.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(model_type, vision_config=vision, **settings, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if noise.ndim > 1:
            tensor.copy_(noise / 2 if "pos" in name else noise * noise[0].numel() ** -0.5)
        else:
            tensor.copy_(noise / 4 if "bias" in name else (1 + noise / 4) / (2 if re.search("[qk]_norm", name) else 1))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model.eval()


@contextmanager
def _control_tokens(more):
    tiny_tokenizer.CONTROL_TOKENS.extend(more)
    try:
        yield
    finally:
        del tiny_tokenizer.CONTROL_TOKENS[-len(more) :]


def _save(folder, model, processor):
    for part in (model, processor, tiny_tokenizer.make_tokenizer()):
        part.save_pretrained(folder)


def _renamed(model, names):
    tensors = {}
    for name, tensor in model.model.state_dict().items():
        if not name.startswith("language_model"):
            for pattern, replacement in names.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor.numpy()
    return tensors


def _write_mmproj(path, projector, processor, keys, tensors):
    out = gguf.GGUFWriter(path, "clip")
    out.add_string("clip.projector_type", projector)
    keys = keys | {"embedding_length": HIDDEN, "block_count": 3, "attention.head_count": 2, "patch_size": PATCH}
    keys |= {"image_mean": [*map(float, processor.image_mean)], "image_std": [*map(float, processor.image_std)]}
    for key, value in keys.items():
        (out.add_array if isinstance(value, list) else out.add_uint32)(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name, values in tensors.items():
        out.add_tensor(name, np.ascontiguousarray(values))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
