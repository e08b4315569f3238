"""An expert profile, and planning with it."""

import json
import random
from contextlib import suppress
from dataclasses import replace

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import SCRATCH, SERVER, checked_plan
from numoe.checkpoint import open_checkpoint
from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import check_destination, load_profile
from numoe_orchestrator.planner import Subject, make_plan

MOST_BYTES = 512
_AS_TEXT = b"\xff"  # The other bytes are the text itself.
_MODELS = [open_checkpoint(tiny_models() / f"{name}.gguf") for name in ("granitemoe", "deepseek-v3", "llama")]
_CPUS, _ONE_GPU = replace(SERVER, gpus=()), replace(SERVER, gpus=SERVER.gpus[:1])


def _deployment(**placement: object) -> Deployment:
    return Deployment.model_validate({"model": {"source": "m", "context": 64}, "placement": placement})


# A GPU with room for only some of the experts is where a profile matters.
_NEED = make_plan(_deployment(gpu_layers="all", cpu_moe=True), Subject(_MODELS[0]), _ONE_GPU).usage[-1].need(2)
_SETTINGS = [
    *((_deployment(split=split), _CPUS) for split in ("auto", "experts")),
    *((_deployment(), replace(SERVER, gpus=(replace(SERVER.gpus[0], memory=_NEED + (n << 20)),))) for n in (1, 2)),
    (_deployment(rules=[{"experts": "0-3", "workers": ["CPU", "CUDA0"]}]), SERVER),
]
_CASES = [(model, *setting, count) for model in _MODELS for setting in _SETTINGS for count in (0, 5, 2**64 - 1)]


def seeds() -> list[bytes]:
    return [*edits.unedited(_CASES), _AS_TEXT + json.dumps({"version": 1, "counts": [[*range(7)]] * 3}).encode()]


def try_input(data: bytes) -> None:
    is_text, path = data[:1] == _AS_TEXT, SCRATCH / "profile.json"
    (model, deployment, hardware, count), rolls = edits.split(b"" if is_text else data[: edits.MOST_BYTES], _CASES)
    counts = [[count] * model.config.experts for _ in range(model.config.layers)]
    tree, later = {"version": 1, "counts": counts}, list[random.Random]()
    for dice in rolls:
        if dice.random() < 0.3:
            later.append(dice)
        elif layer := dice.choice(counts):
            layer[dice.randrange(len(layer))] = dice.getrandbits(dice.randint(0, 64))
    for dice in later:
        edits.edit_tree(tree, dice, ["version", "counts"])
    path.write_bytes(data[1:] if is_text else json.dumps(tree).encode())
    with suppress(InputError):
        check_destination(path)
    checked_plan(deployment, Subject(model, load_profile(path, model.config)), hardware)
