"""Everything that is decided before a process starts."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from numoe.errors import InputError
from numoe.plan import MAX_OUTPUTS
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator.cli.planning import Planning, this_machine
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.expert_profile import check_destination
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.engine.speculative.speculation import Lengths
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.json_text import parse_object
from numoe_orchestrator.requests.parser import Defaults
from numoe_orchestrator.service.applying import keys_changed_by_flags
from numoe_orchestrator.service.service import Setup
from numoe_orchestrator.text.tokenizer.loading import MAX_TEMPLATE_BYTES

MAX_WAITING = 1024


def setup_from(args: Namespace, deployment: Deployment) -> Setup:
    flags, model = vars(args), deployment.model
    variables = parse_object(flags.get("chat_template_kwargs") or "", "--chat-template-kwargs", MAX_TEMPLATE_BYTES)
    defaults = Defaults(_sampling_from(flags), max(0, flags.get("predict") or 0) or None, variables)
    template = read_text(file, MAX_TEMPLATE_BYTES) if (file := flags.get("chat_template_file")) else None
    if flags.get("predict") == 0:
        raise InputError("-n must be at least 1, or -1 for no limit.")
    if args.draft_min > args.draft_max:
        raise InputError(f"--draft-min is {args.draft_min}, which is more than --draft-max, {args.draft_max}.")
    if flags.get("save_profile"):
        check_destination(args.save_profile)
    planning = Planning(args, this_machine(args))
    if deployment.draft:
        planning.checkpoint(deployment.draft.model)  # Downloads happen here, where Ctrl-C can end them.
    name = flags.get("alias") or (Path(model.source).absolute().name if os.path.exists(model.source) else model.source)
    return Setup(
        name.rstrip(":"),
        planning.checkpoint(model),
        deployment,
        planning,
        connect_seconds=args.connect_timeout,
        max_running=max(0, flags.get("parallel") or 0) or MAX_OUTPUTS,
        max_waiting=MAX_WAITING if flags.get("max_queue") is None else args.max_queue,
        request_seconds=flags.get("request_timeout"),
        guesses=Lengths(args.draft_min, args.draft_max),
        defaults=defaults,
        chat_template=template,
        takes_chats="chat_template_file" in flags and not flags.get("no_conversation"),
        flag_keys=keys_changed_by_flags(
            load_deployment(args.file) if args.file else Deployment(model=model), deployment
        ),
    )


def _sampling_from(flags: dict[str, Any]) -> Sampling:
    given = {field.name: flags.get(field.name) for field in Sampling.DESCRIPTOR.fields}
    defaults = Sampling(**given | ({"seed": None} if given["seed"] == -1 else {}))
    sampling.resolve(defaults)  # Refuses bad values now, and not in every request.
    return defaults
