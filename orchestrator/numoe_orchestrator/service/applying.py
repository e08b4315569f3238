"""Makes the deployment that `apply` asks for, from the deployment in force and the deployment that it was sent."""

import os
from collections.abc import Set

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment, Model, Placement

# These stay unless the new file sets them, as do the model's settings and the draft. Other keys of the placement stay
# only if a flag set them: leaving out a rule that an earlier file had is the way to remove it.
_LASTING_KEYS = frozenset({"threads", "threads_batch", "cpus", "isa"})
WORKERS = "workers"


def keys_changed_by_flags(from_file: Deployment, with_flags: Deployment) -> frozenset[str]:
    """Each of the keys is a key of the placement, or WORKERS."""
    keys = {key for key, value in with_flags.placement if value != getattr(from_file.placement, key)}
    if with_flags.workers != from_file.workers:
        keys.add(WORKERS)
    return frozenset(keys)


def stated_keys(deployment: Deployment) -> Set[str]:
    """Returns the keys, of the same kinds, that a deployment's file has set."""
    keys = set(deployment.placement.model_fields_set)
    if WORKERS in deployment.model_fields_set:
        keys.add(WORKERS)
    return keys


def merged(current: Deployment, new: Deployment, flag_keys: Set[str]) -> Deployment:
    if _resolved(new.model.source) != _resolved(current.model.source):
        raise InputError(f"The service runs {current.model.source!r}. For another model, start another service.")

    kept_model_keys = Model.model_fields.keys() - new.model.model_fields_set
    kept_model_keys.add("source")
    kept_model = {key: getattr(current.model, key) for key in kept_model_keys}

    kept_keys = (flag_keys | _LASTING_KEYS) - stated_keys(new)
    kept_placement = {key: getattr(current.placement, key) for key in Placement.model_fields if key in kept_keys}
    model = new.model.changed(**kept_model)
    if model.changes != current.model.changes:
        raise InputError("Adapters, overrides and the rope's settings make another model. Start the service again.")
    return new.changed(
        model=model,
        placement=new.placement.changed(**kept_placement),
        workers=current.workers if WORKERS in kept_keys else new.workers,
        draft=new.draft if "draft" in new.model_fields_set else current.draft,
    )


def _resolved(source: str) -> str:
    return os.path.realpath(source) if os.path.exists(source) else source
