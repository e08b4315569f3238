"""Tiny random models, made by transformers, which is also the reference for what they should say."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.tiny_families import FAMILIES
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_tokenizer import CONTROL_TOKENS, VOCABULARY, make_tokenizer

CONTEXT = 8192
_COMMON = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "rms_norm_eps": 1e-5}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def make_model(family, model_type=None, **changes):
    """The weights depend only on the family and the shapes."""
    usual, _, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type or usual, **deepcopy(_COMMON | _TOKENS | settings | changes))
    model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    preferences = [(name, buffer) for name, buffer in model.named_buffers() if "correction_bias" in name]
    for name, parameter in (*model.named_parameters(), *preferences):
        parameter.data = _weights(name, torch.randn(parameter.shape, generator=generator), config)
    return model.eval()


def _weights(name, noise, config):
    if name.endswith("A_log"):  # Some heads remember for long.
        return noise - 3
    if "gate_up_proj_bias" in name:  # Some values reach the clamp.
        return torch.where(noise > 2, 7.0, noise / 4)
    if "bias" in name or ("norm" in name and "linear_attn" not in name and hasattr(config, "linear_num_key_heads")):
        return noise / 4
    if noise.ndim == 1:
        return 1 + noise / 4
    gain = 2 if name.endswith("lm_head.weight") else 4 if "embed" in name and not config.tie_word_embeddings else 1
    return noise * gain * noise.shape[-1] ** -0.5


def logprobs_of(model, tokens):
    """[position, token]"""
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].float().log_softmax(-1).numpy()


def scores_of(model, tokens):
    return logprobs_of(model, tokens)[np.arange(len(tokens) - 1), tokens[1:]]


@dataclass
class TinyModel:
    family: str
    reference: torch.nn.Module
    safetensors: Path
    gguf: Path


def save(family, folder):
    model = make_model(family)
    model.save_pretrained(folder / family)
    make_tokenizer().save_pretrained(folder / family)
    return TinyModel(family, model, folder / family, write_gguf(folder / f"{family}.gguf", model, family))


class TinyModels(dict):
    """By family. Each is made when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, family):
        return self.setdefault(family, save(family, self.folder))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(len(CONTROL_TOKENS), VOCABULARY, count).tolist()
