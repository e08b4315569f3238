"""`--sweep KEY=A,B` runs every combination of some settings' values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import pydantic

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment, Model, Placement

MAX_COMBINATIONS = 256
_KEYS = ("gpu_layers", "cpu_moe", "no_host", "offload_rows", "repack", "split", "threads", "isa", "step_rows")

Combination = dict[str, Any]  # It has a value for each key that is swept.


def combinations(sweeps: Sequence[str]) -> list[Combination]:
    values: dict[str, list[Any]] = {}
    for sweep in sweeps:
        key, _, texts = sweep.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key not in _KEYS or not texts.strip(" ,"):
            raise InputError(f"--sweep {sweep!r:.60} is not KEY=VALUE,VALUE. The keys are {', '.join(_KEYS)}.")
        values.setdefault(key, []).extend(_read_value(key, text) for text in texts.split(",") if text.strip())
    count = math.prod(len(choices) for choices in values.values())
    if count > MAX_COMBINATIONS:
        raise InputError(f"--sweep asks for {count} runs, and the limit is {MAX_COMBINATIONS}.")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def applied(deployment: Deployment, combination: Combination) -> Deployment:
    model_changes = {key: value for key, value in combination.items() if key in Model.model_fields}
    placement_changes = {key: value for key, value in combination.items() if key not in Model.model_fields}
    model = deployment.model.changed(**model_changes)
    placement = deployment.placement.changed(**placement_changes)
    return deployment.changed(model=model, placement=placement)


def _read_value(key: str, text: str) -> Any:
    """Reads the value as a deployment file would."""
    try:
        if key in Model.model_fields:
            return getattr(Model.model_validate({"source": "-", key: text}), key)
        return getattr(Placement.model_validate({key: text}), key)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"--sweep {key}={text.strip():.40}: {reason}.") from None
