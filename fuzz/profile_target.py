"""An expert profile, and planning with it."""

import itertools
import json
import random
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import SCRATCH, SERVER, checked_plan
from numoe.errors import InputError
from numoe.models.reading import open_model
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import check_destination, load_profile
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel

MAX_BYTES = 512
_AS_TEXT = b"\xff"  # After this first byte, an input is the text of the profile itself.
_MODELS = [open_model(tiny_models() / f"{name}.gguf") for name in ("granitemoe", "deepseek-v3", "llama")]
_NO_GPU = replace(SERVER, gpus=())
_ONE_GPU = replace(SERVER, gpus=SERVER.gpus[:1])


def _deployment(**placement: object) -> Deployment:
    return Deployment.model_validate({"model": {"source": "m", "context": 64}, "placement": placement})


_NEED = make_plan(_deployment(gpu_layers="all", cpu_moe=True), ProfiledModel(_MODELS[0]), _ONE_GPU).usage[-1].need(2)


def _small_gpu(spare_mib: int) -> Hardware:
    """A profile matters where a GPU has memory for only some of the experts."""
    gpu = replace(SERVER.gpus[0], memory=_NEED + (spare_mib << 20))
    return replace(SERVER, gpus=(gpu,))


_SETTINGS = [
    (_deployment(split="auto"), _NO_GPU),
    (_deployment(split="experts"), _NO_GPU),
    (_deployment(), _small_gpu(1)),
    (_deployment(), _small_gpu(2)),
    (_deployment(rules=[{"experts": "0-3", "workers": ["CPU", "CUDA0"]}]), SERVER),
]
_CASES = list(itertools.product(_MODELS, _SETTINGS, (0, 5, 2**64 - 1)))


def seeds() -> list[bytes]:
    text = json.dumps({"version": 1, "counts": [list(range(7))] * 3})
    return [*edits.unedited(_CASES), _AS_TEXT + text.encode()]


def try_input(data: bytes) -> None:
    is_text = data.startswith(_AS_TEXT)
    case, rngs = edits.seed_and_edits(b"" if is_text else data[: edits.MAX_BYTES], _CASES)
    model, (deployment, hardware), count = case
    path = SCRATCH / "profile.json"
    if is_text:
        path.write_bytes(data[1:])
    else:
        counts = [[count] * model.experts for _ in range(model.layers)]
        path.write_text(json.dumps(_edited_profile(counts, rngs)))
    with suppress(InputError):
        check_destination(path)
    checked_plan(deployment, ProfiledModel(model, load_profile(path, model)), hardware)


def _edited_profile(counts: list[list[int]], rngs: list[random.Random]) -> Any:
    """Most edits change one count. The others come last, because they may spoil the profile's structure."""
    structure_edits = []
    for rng in rngs:
        if rng.random() < 0.3:
            structure_edits.append(rng)
            continue
        layer = rng.choice(counts)
        if layer:
            layer[rng.randrange(len(layer))] = rng.getrandbits(rng.randint(0, 64))
    profile = {"version": 1, "counts": counts}
    for rng in structure_edits:
        edits.edit_tree(profile, rng, ["version", "counts"])
    return profile
