"""Makes the deployment that `apply` asks for, from the deployment in force and the deployment that it was sent."""

import os
from collections.abc import Set

from numoe_orchestrator.config.deployment import Deployment, Model, Placement

# These stay unless the new file sets them, as do the model's settings and the draft. Other keys of the placement stay
# only if a flag set them: leaving out a rule that an earlier file had is the way to remove it.
_LASTING_KEYS = frozenset({"threads", "threads_batch", "cpus", "isa"})
_KEYS_FOR_ANY_MODEL = {"quantize", "context", "step_rows", "cache_type_k", "cache_type_v", "states", "swa_full"}
_KEYS_OF_THE_MODEL_ITSELF = ("changes", "pooling", "mmproj", "image_max_tokens")
WORKERS = "workers"


def keys_changed_by_flags(from_file: Deployment, with_flags: Deployment) -> frozenset[str]:
    """Returns the keys of the placement that flags have changed, and WORKERS if they have changed the workers."""
    keys = {key for key, value in with_flags.placement if value != getattr(from_file.placement, key)}
    if with_flags.workers != from_file.workers:
        keys.add(WORKERS)
    return frozenset(keys)


def stated_keys(deployment: Deployment) -> Set[str]:
    """Returns the keys of the placement that a deployment's file has set, and WORKERS if it lists the workers."""
    keys = set(deployment.placement.model_fields_set)
    if WORKERS in deployment.model_fields_set:
        keys.add(WORKERS)
    return keys


def is_another_model(current: Deployment, new: Deployment) -> bool:
    """Adapters, overrides, the rope's settings, the pooling and the image encoder make another model too."""
    model = _merged_model(current, new)
    is_changed = any(getattr(model, key) != getattr(current.model, key) for key in _KEYS_OF_THE_MODEL_ITSELF)
    return is_changed or not _has_same_source(current, new)


def merged(current: Deployment, new: Deployment, flag_keys: Set[str]) -> Deployment:
    kept_keys = (flag_keys | _LASTING_KEYS) - stated_keys(new)
    kept_placement = {key: getattr(current.placement, key) for key in Placement.model_fields if key in kept_keys}
    keeps_draft = "draft" not in new.model_fields_set and _has_same_source(current, new)
    return new.changed(
        model=_merged_model(current, new),
        placement=new.placement.changed(**kept_placement),
        workers=current.workers if WORKERS in kept_keys else new.workers,
        draft=current.draft if keeps_draft else new.draft,
        serve=current.serve,
    )


def _merged_model(current: Deployment, new: Deployment) -> Model:
    if _has_same_source(current, new):
        kept_keys = (Model.model_fields.keys() - new.model.model_fields_set) | {"source"}
    else:
        kept_keys = _KEYS_FOR_ANY_MODEL - new.model.model_fields_set
    return new.model.changed(**{key: getattr(current.model, key) for key in kept_keys})


def _has_same_source(current: Deployment, new: Deployment) -> bool:
    return _resolved(new.model.source) == _resolved(current.model.source)


def _resolved(source: str) -> str:
    return os.path.realpath(source) if os.path.exists(source) else source
