"""`--sweep KEY=A,B`: every combination of some settings' values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import pydantic

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment, Model, Placement

MAX_COMBINATIONS = 256
_KEYS = ("gpu_layers", "cpu_moe", "no_host", "offload_rows", "repack", "split", "threads", "isa", "step_rows")

Settings = dict[str, Any]


def combinations(sweeps: Sequence[str]) -> list[Settings]:
    values: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, texts = sweep.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key not in _KEYS or not texts.strip(" ,"):
            raise InputError(f"--sweep {sweep!r:.60} is not KEY=VALUE,VALUE. The keys are {', '.join(_KEYS)}.")
        values.setdefault(key, []).extend(_read(key, text) for text in texts.split(",") if text.strip())
    if (count := math.prod(map(len, values.values()))) > MAX_COMBINATIONS:
        raise InputError(f"--sweep asks for {count} runs, and the limit is {MAX_COMBINATIONS}.")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def applied(deployment: Deployment, settings: Settings) -> Deployment:
    model = {key: value for key, value in settings.items() if key in Model.model_fields}
    placement = {key: value for key, value in settings.items() if key not in model}
    return deployment.changed(
        model=deployment.model.changed(**model), placement=deployment.placement.changed(**placement)
    )


def _read(key: str, text: str) -> Any:
    try:
        section = (
            Model.model_validate({"source": "-", key: text})
            if key in Model.model_fields
            else Placement.model_validate({key: text})
        )
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"--sweep {key}={text.strip():.40}: {reason}.") from None
    return getattr(section, key)
