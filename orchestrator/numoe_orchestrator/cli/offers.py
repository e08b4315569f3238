"""Names the models of a command, and gives each its flags."""

import copy
import os
from argparse import Namespace

from numoe.errors import InputError
from numoe_orchestrator.cli.overrides import whole_deployment, with_flags
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.model_list import find_name, listed_deployments, short_name_of
from numoe_orchestrator.service.applied_deployment import keys_changed_by_flags
from numoe_orchestrator.service.setup import Offer, name_of

# These flags, named by their destinations, fit only one model. Among several models, they apply to the model of -m.
_FOR_ONE_MODEL = {
    "alias": "--alias",
    "lora": "--lora",
    "mmproj": "--mmproj",
    "override_kv": "--override-kv",
    "expert_profile": "--expert-profile",
    "model_draft": "-md",
    "hf_repo_draft": "-hfd",
    "gpu_layers_draft": "-ngld",
    "cpu_moe_draft": "--cpu-moe-draft",
    "n_cpu_moe_draft": "--n-cpu-moe-draft",
}


def offers_from(args: Namespace, deployment: Deployment) -> tuple[Offer, ...]:
    """`deployment` has the flags already. If the deployment has a model of its own, that model comes first."""
    whole = whole_deployment(args)
    alias = getattr(args, "alias", None)
    if not deployment.models:
        name = alias or name_of(deployment.model.source)
        return (Offer(name, bool(alias), deployment, keys_changed_by_flags(whole, deployment)),)

    def offer(name: str, without_flags: Deployment, flags: Namespace) -> Offer:
        own = with_flags(without_flags, flags).changed(serve=deployment.serve)
        return Offer(name, True, own, keys_changed_by_flags(without_flags, own))

    listed = listed_deployments(whole)
    offers = []
    given_for_one = [destination for destination in _FOR_ONE_MODEL if getattr(args, destination)]
    if whole.model.source:
        own_name, own = _take_default(whole, listed)
        name = alias or own_name
        if find_name(name, listed):
            raise InputError(f"Two models are named {name!r}. Give the first another name with --alias.")
        offers.append(offer(name, own, args))
    elif given_for_one:
        flag = _FOR_ONE_MODEL[given_for_one[0]]
        raise InputError(f"{flag} is for one model. Name that with -m, or list the models in a deployment file.")

    general_flags = copy.copy(args)
    for destination in given_for_one:
        setattr(general_flags, destination, None)
    offers += [offer(name, own, general_flags) for name, own in listed.items()]
    return tuple(offers)


def _take_default(whole: Deployment, listed: dict[str, Deployment]) -> tuple[str, Deployment]:
    """Returns the deployment's own model. If the list has that model too, by name or by file, it leaves the list."""
    source = whole.model.source
    name = None if os.path.exists(source) else find_name(source, listed)
    if name:
        return name, listed.pop(name)
    name = short_name_of(source)
    if name in listed and os.path.realpath(listed[name].model.source) == os.path.realpath(source):
        del listed[name]
    return name, whole.changed(models=())
