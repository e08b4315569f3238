"""Turns the flags of a command that starts a service into the service's `Setup`."""

from argparse import Namespace

from numoe.errors import InputError
from numoe.limits import MAX_OUTPUTS
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator.cli.overrides import positive
from numoe_orchestrator.cli.reply_defaults import defaults_from, template_from
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.expert_profile import check_destination
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.service.applying import keys_changed_by_flags
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine
from numoe_orchestrator.service.setup import Setup, name_of

MAX_WAITING = 1024
MAX_DRAFT_TOKENS = 63


def setup_from(args: Namespace, deployment: Deployment) -> Setup:
    flags = vars(args)  # The flags that only some of the commands have are read from this.
    takes_requests = "chat_template" in flags
    defaults = defaults_from(args) if takes_requests else Defaults(Sampling(), None, {})
    template = template_from(args) if takes_requests else None
    if args.draft_min > args.draft_max:
        raise InputError(f"--draft-min is {args.draft_min}, which is more than --draft-max, {args.draft_max}.")
    if flags.get("save_profile"):
        check_destination(args.save_profile)

    planning = Planning(PlanningOptions(args.gpu, asked_to_quantize=bool(args.quantize)), this_machine(args.numa))
    # Downloads happen here, on the main thread, where Ctrl-C can end them.
    if deployment.draft:
        planning.model(deployment.draft.model)
    model = planning.model(deployment.model)

    without_flags = load_deployment(args.file) if args.file else Deployment(model=deployment.model)
    return Setup(
        name=flags.get("alias") or name_of(deployment.model.source),
        has_alias=bool(flags.get("alias")),
        model=model,
        deployment=deployment,
        place=planning,
        connect_seconds=args.connect_timeout,
        max_running=positive(flags.get("parallel")) or MAX_OUTPUTS,
        max_waiting=MAX_WAITING if flags.get("max_queue") is None else args.max_queue,
        request_seconds=flags.get("request_timeout"),
        draft_lengths=DraftLengths(args.draft_min, min(args.draft_max, MAX_DRAFT_TOKENS)),
        defaults=defaults,
        chat_template=template,
        takes_chats=takes_requests and not flags.get("no_conversation"),
        flag_keys=keys_changed_by_flags(without_flags, deployment),
        prefills_assistant=flags.get("prefill_assistant", True),
        shows_slots=flags.get("slots", True),
        has_llama_metrics=flags.get("metrics", False),
    )
