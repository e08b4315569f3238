"""Everything that is decided before a process starts."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from numoe.errors import InputError
from numoe.plan import MAX_OUTPUTS
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator import sampling
from numoe_orchestrator.cli.planning import plan_from, this_machine
from numoe_orchestrator.deployment import Deployment
from numoe_orchestrator.expert_profile import check_destination
from numoe_orchestrator.service import Setup


def setup_from(args: Namespace, deployment: Deployment) -> Setup:
    flags, model = vars(args), deployment.model
    defaults = _sampling_from(flags)
    if deployment.draft:
        raise InputError("This version of numoe can plan a draft model, but not run one. Leave out -md and `draft`.")
    if flags.get("save_profile"):
        check_destination(args.save_profile)
    planned = plan_from(args, deployment, this_machine(args))
    name = flags.get("alias") or (Path(model.source).absolute().name if os.path.exists(model.source) else model.source)
    max_running = max(0, flags.get("parallel") or 0) or MAX_OUTPUTS
    return Setup(
        name.rstrip(":"), planned.problem.subject.checkpoint, planned.plan, model.context, max_running, defaults
    )


def _sampling_from(flags: dict[str, Any]) -> Sampling:
    given = {field.name: flags.get(field.name) for field in Sampling.DESCRIPTOR.fields}
    defaults = Sampling(**given | ({"seed": None} if given["seed"] == -1 else {}))
    sampling.resolve(defaults)  # Refuses bad values now, and not in every request.
    return defaults
