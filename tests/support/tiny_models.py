"""Tiny random models, made by transformers, which is also the reference for what they should say."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_families import FAMILIES
from tests.support.tiny_gguf import is_offset_norm, write_gguf
from tests.support.tiny_tokenizer import CONTROL_TOKENS, VOCABULARY, make_tokenizer

CONTEXT = 8192
_COMMON = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "rms_norm_eps": 1e-5}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


class _WithHead(torch.nn.Module):
    """transformers has some language models only as the text part of a larger model, without an output layer."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.model = getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens):
        return SimpleNamespace(logits=self.lm_head(self.model(tokens).last_hidden_state))

    def save_pretrained(self, folder):
        self.model.save_pretrained(folder)
        tensors = {f"model.{name}": value for name, value in load_file(folder / "model.safetensors").items()}
        save_file(tensors | {"lm_head.weight": self.lm_head.weight.data}, folder / "model.safetensors")


def make_model(family, model_type=None, **changes):
    """The weights depend only on the family and the shapes."""
    usual, _, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type or usual, **deepcopy(_COMMON | _TOKENS | settings | changes))
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model = transformers.AutoModelForCausalLM.from_config(config) if has_head else _WithHead(config)
    generator = torch.Generator().manual_seed(0)
    preferences = [(name, buffer) for name, buffer in model.named_buffers() if "correction_bias" in name]
    for name, parameter in (*model.named_parameters(), *preferences):
        parameter.data = _weights(name, torch.randn(parameter.shape, generator=generator), config)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            orders = torch.rand(len(table), config.n_routed_experts, generator=generator).argsort()
            table.data = orders[:, : table.shape[1]].contiguous()
    return model.eval()


def _weights(name, noise, config):
    if name.endswith("A_log"):  # Some heads remember for long.
        return noise - 3
    if "gate_up_proj_bias" in name:  # Some values reach the clamp.
        return torch.where(noise > 2, 7.0, noise / 4)
    if "bias" in name or is_offset_norm(name, config):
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
