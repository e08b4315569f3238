"""Multi-token prediction. Its drafts are compared with those of the same block in transformers."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from numoe.models.reading import open_model
from tests.support.faults import EXACTLY, kill_worker
from tests.support.gpus import machine_with
from tests.support.processes import numoe, refusal, serving
from tests.support.tiny_families import SETTINGS
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model, random_tokens

HIDDEN = 64
FEW = [5, 6, 7]  # With so few tokens to choose from, even a random predictor is often right.
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": dict.fromkeys(FEW, 99)}
LAST_TYPES = {
    "qwen35moe": {"layer_types": "full_attention"},
    "glm-dsa": {"indexer_types": "full"},
    "qwen4exp": {"layer_types": "indexed_attention"},
    "deepseek-v4": {"layer_types": "sliding_attention", "mlp_layer_types": "moe"},
}


class Predicted:
    """A tiny model with one more block, which becomes its predictor."""

    def __init__(self, family):
        self.family = family
        self.layers = SETTINGS[family].get("num_hidden_layers", 3)
        lists = {key: [*SETTINGS[family][key], last] for key, last in LAST_TYPES.get(family, {}).items()}
        self.whole = make_model(family, num_hidden_layers=self.layers + 1, **lists)
        rng = np.random.default_rng(0)
        self.extras = {name: 1 + rng.normal(size=HIDDEN) / 4 for name in ("enorm", "hnorm", "shared_head_norm")}
        self.extras["eh_proj"] = rng.normal(size=(HIDDEN, 2 * HIDDEN)) / 8
        self.extras = {name: value.astype(np.float32) for name, value in self.extras.items()}

    def write(self, path, keeps=lambda name: True):
        def add_extras(tensors):
            tensors |= {f"blk.{self.layers}.nextn.{name}.weight": value for name, value in self.extras.items()}
            for name in [name for name in tensors if not keeps(name)]:
                del tensors[name]

        def add_key(out):
            out.add_nextn_predict_layers(1)

        return write_gguf(path, self.whole, self.family, edit_keys=add_key, edit_tensors=add_extras)

    def write_qwens_folder(self, folder):
        self.whole.save_pretrained(folder)
        stored = load_file(folder / "model.safetensors")
        tensors = {name.replace(f"model.layers.{self.layers}.", "mtp.layers.0."): each for name, each in stored.items()}
        norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
        tensors |= {f"mtp.{own}.weight": torch.tensor(self.extras[name] - 1) for name, own in norms.items()}
        save_file(tensors | {"mtp.fc.weight": torch.tensor(self.extras["eh_proj"])}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_hidden_layers": self.layers, "layer_types": config["layer_types"][:-1]}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @torch.no_grad()
    def drafts_after(self, tokens, count):
        served = self._with_blocks(slice(None, -1))
        predictor = self._with_blocks(slice(-1, None))
        predictor.norm = torch.nn.Identity()
        states = served(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        states = torch.cat([torch.zeros(1, HIDDEN), states])
        drafts = []
        for _ in range(count):
            embedded = served.embed_tokens(torch.tensor(tokens + drafts))
            joined = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", states)], dim=-1)
            inputs = joined @ torch.tensor(self.extras["eh_proj"]).T
            last = predictor(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, self._norm("shared_head_norm", last)])
            drafts.append(FEW[self.whole.lm_head(states[-1])[FEW].argmax()])
        return drafts

    def _with_blocks(self, blocks):
        model = deepcopy(self.whole.model)
        model.layers = model.layers[blocks]
        if hasattr(model.config, "layer_types"):
            model.config.layer_types = model.config.layer_types[blocks]
        return model

    def _norm(self, name, x):
        return torch.nn.functional.rms_norm(x, [HIDDEN], torch.tensor(self.extras[name]), 1e-5)


def counted(server, name):
    return server.metric(f"numoe_spec_decode_num_{name}_tokens_total", source="mtp")


@pytest.mark.parametrize(
    ("family", "form", "flags"),
    [
        ("glm4moe", "gguf", "--cpu-workers 2 --split width"),
        ("qwen35moe", "folder", "--cpu-workers 2 --split layers --quantize none"),
        pytest.param("deepseek-v3", "gguf", "", marks=pytest.mark.slow),
        pytest.param("glm4moe", "gguf", "--gpu webgpu --cpu-moe -c 128", marks=pytest.mark.slow),
    ],
)
def test_it_drafts_what_the_block_predicts(tmp_path, family, form, flags):
    """Of four tokens, the second and third are drafted together. After a wrong second, the third is drafted again."""
    model = Predicted(family)
    path = model.write(tmp_path / "m.gguf") if form == "gguf" else model.write_qwens_folder(tmp_path)
    forced = ("--draft-min", 2, "--draft-max", 2, *EXACTLY, *flags.split())
    expected = []
    with serving("-m", path, *forced, machine=machine_with("webgpu")) as server:
        for seed in range(16):
            prompt = random_tokens(28 + seed, seed)
            new = list(server.client.generate(token_ids=prompt, max_tokens=4, **GREEDY).token_ids)
            first, second = model.drafts_after(prompt + new[:1], 2)
            if first == new[1]:
                expected.append(1 + (second == new[2]))
            else:
                expected.append(int(model.drafts_after(prompt + new[:2], 1) == new[2:3]))
            assert counted(server, "accepted") == sum(expected)
    assert set(expected) == {0, 1, 2}


@pytest.mark.parametrize(
    ("family", "gpu"),
    [
        ("qwen35moe", "none"),
        ("qwen4exp", "none"),
        ("deepseek-v4", "none"),
        pytest.param("glm-dsa", "none", marks=pytest.mark.slow),
        pytest.param("glm4moe", "cuda", marks=pytest.mark.slow),
    ],
)
def test_greedy_text_is_the_same_without_it(tmp_path, family, gpu):
    def texts(server):
        made = []
        for prompt in (shared, shared + FEW, random_tokens(9, 1)):
            made.append(list(server.client.generate(token_ids=prompt, max_tokens=new, **GREEDY).token_ids))
            if prompt == shared + FEW and gpu == "none":
                kill_worker(server, 0)
        return made

    shared, new = random_tokens(80), 60 if gpu == "none" else 5
    flags = ("-m", Predicted(family).write(tmp_path / "m.gguf"), "-c", 256, "--gpu", gpu, *EXACTLY)
    with serving(*flags, "--spec-type", "none", machine=machine_with("cuda")) as server:
        expected = texts(server)
    with serving(*flags, "--spec-type", "draft-mtp", "--spec-draft-n-min", 3, machine=machine_with("cuda")) as server:
        assert texts(server) == expected
        assert counted(server, "accepted") < counted(server, "draft")


def test_an_mtp_file_is_found_beside_its_model(tmp_path):
    def plan(*flags):
        return numoe("plan", "-m", path, *flags).stdout

    model = Predicted("glm4moe")
    path = write_gguf(tmp_path / "Tiny-Q4.gguf", make_model("glm4moe"), "glm4moe")
    assert "no mtp file" in refusal("plan", "-m", path, "--mtp")
    other = Predicted("qwen35moe").write(
        tmp_path / "mtp-Tiny-Q4.gguf", lambda name: "blk." not in name or "blk.4." in name
    )
    assert "draft" not in plan()
    assert "another model" in refusal("plan", "-m", path, "-md", other)

    own = model.write(tmp_path / "mtp-Tiny-Q8.gguf", lambda name: "blk." not in name or "blk.3." in name)
    assert ["draft" in plan(*flags) for flags in ((), ("--no-mtp",), ("-md", own))] == [True, False, True]
    assert "-md" in refusal("plan", "-m", own)
    with serving("-m", path, "--draft-min", 1) as server:
        server.client.generate(token_ids=random_tokens(9), max_tokens=4, **GREEDY)
        assert counted(server, "draft") > 0


def test_a_predictor_that_cannot_run_is_left_out(tmp_path):
    path = Predicted("glm4moe").write(tmp_path / "m.gguf", lambda name: "hnorm" not in name)
    assert open_model(path).predictor is None
    assert "Multi-token prediction is off" in numoe("plan", "-m", path).stderr
    assert "nextn.hnorm" in refusal("plan", "-m", path, "--mtp")
