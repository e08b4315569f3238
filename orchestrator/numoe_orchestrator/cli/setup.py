"""Turns the flags of a command that starts a service into the `Catalog` of its models."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from numoe.errors import InputError
from numoe.limits import MAX_OUTPUTS
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator.cli.offers import offers_from
from numoe_orchestrator.cli.overrides import positive
from numoe_orchestrator.cli.reply_defaults import defaults_from, diffusion_flags_from, template_from
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.expert_profile import check_destination
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine
from numoe_orchestrator.service.setup import Catalog, Offer, Setup

MAX_WAITING = 1024
MAX_DRAFT_TOKENS = 63


def catalog_from(args: Namespace, deployment: Deployment, cache_folder: EntryFolder | None = None) -> Catalog:
    flags = vars(args)  # The flags that only some of the commands have are read from this.
    takes_requests = "chat_template" in flags  # `bench` and `perplexity` have no flags for replies.
    defaults = defaults_from(args) if takes_requests else Defaults(Sampling(), None, {})
    defaults = replace(defaults, diffusion=diffusion_flags_from(args))
    template = template_from(args) if takes_requests else None
    if args.draft_min > args.draft_max:
        raise InputError(f"--draft-min is {args.draft_min}, which is more than --draft-max, {args.draft_max}.")
    if flags.get("save_profile"):
        check_destination(args.save_profile)
    max_waiting = MAX_WAITING if flags.get("max_queue") is None else args.max_queue
    hardware = this_machine(args.numa)
    offers = offers_from(args, deployment)

    # Downloads happen here, on the main thread, where Ctrl-C can end them.
    paths = {}
    for offer in offers:
        if offer.deployment.draft:
            paths[offer.deployment.draft.model.source] = hub.locate(offer.deployment.draft.model.source)
        settings = offer.deployment.model
        paths[settings.source] = hub.locate(settings.source, with_mmproj=settings.mmproj is None)

    def locate(source: str) -> Path:
        if source not in paths:  # Only `apply` brings other sources.
            paths[source] = hub.locate(source)
        return paths[source]

    def setup_for(offer: Offer) -> Setup:
        planning = Planning(PlanningOptions(args.gpu, asked_to_quantize=bool(args.quantize)), hardware, locate)
        if offer.deployment.draft:
            planning.model(offer.deployment.draft.model)
        return Setup(
            **vars(offer),
            model=planning.model(offer.deployment.model),
            place=planning,
            connect_seconds=args.connect_timeout,
            max_running=positive(flags.get("parallel")) or MAX_OUTPUTS,
            max_waiting=max_waiting,
            request_seconds=flags.get("request_timeout"),
            draft_lengths=DraftLengths(args.draft_min, min(args.draft_max, MAX_DRAFT_TOKENS)),
            defaults=defaults,
            chat_template=template,
            takes_chats=takes_requests and not flags.get("no_conversation"),
            prefills_assistant=flags.get("prefill_assistant", True),
            shows_slots=flags.get("slots", True),
            cache_folder=cache_folder,
            always_embeds=flags.get("embeddings", False),
        )

    return Catalog(
        offers=offers,
        default=setup_for(offers[0]) if deployment.model.source else None,
        setup_for=setup_for,
        locate=locate,
        deployment=deployment,
        max_loaded=flags.get("models_max") or len(offers),
        idle_seconds=positive(flags.get("sleep_idle_seconds")),
        max_waiting=MAX_OUTPUTS + max_waiting,
        has_llama_metrics=flags.get("metrics", False),
        always_embeds=flags.get("embeddings", False),
    )
