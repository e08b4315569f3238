"""Names the models of a command, and gives each its flags."""

import os
from argparse import Namespace

from numoe.errors import InputError
from numoe_orchestrator.cli.overrides import whole_deployment, with_flags
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.model_list import find_name, listed_deployments, short_name_of
from numoe_orchestrator.service.applying import keys_changed_by_flags
from numoe_orchestrator.service.setup import Offer, name_of

# These flags, named by their destinations, fit only one model. Among several, they are for that of -m.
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
    """`deployment` has the flags already. If it has a model of its own, that comes first."""
    whole = whole_deployment(args)
    alias = getattr(args, "alias", None)
    if not deployment.models:
        name = alias or name_of(deployment.model.source)
        return (Offer(name, bool(alias), deployment, keys_changed_by_flags(whole, deployment)),)

    def offer(name: str, without_flags: Deployment, flags: Namespace) -> Offer:
        own = with_flags(without_flags, flags).changed(serve=deployment.serve)
        return Offer(name, True, own, keys_changed_by_flags(without_flags, own))

    listed = listed_deployments(whole)
    first = []
    if whole.model.source:
        name, own = _take_default(whole, listed)
        if find_name(alias or name, listed):
            raise InputError(f"Two models are named {alias or name!r}. Give the first another name with --alias.")
        first.append(offer(alias or name, own, args))
    else:
        for destination, flag in _FOR_ONE_MODEL.items():
            if getattr(args, destination):
                raise InputError(
                    f"{flag} is for one model. Name that with -m, or list the models in a deployment file."
                )
    general_flags = Namespace(**vars(args) | {name: None for name in _FOR_ONE_MODEL if getattr(args, name)})
    return (*first, *(offer(name, own, general_flags) for name, own in listed.items()))


def _take_default(whole: Deployment, listed: dict[str, Deployment]) -> tuple[str, Deployment]:
    """If the deployment's own model is a listed one, by its name or by its file, this takes it off the list."""
    source = whole.model.source
    name = None if os.path.exists(source) else find_name(source, listed)
    if name:
        return name, listed.pop(name)
    name = short_name_of(source)
    if name in listed and os.path.realpath(listed[name].model.source) == os.path.realpath(source):
        del listed[name]
    return name, whole.changed(models=())
