"""A command line and its LLAMA_ARG_ variables, as far as the deployment and its plan. No model is looked for."""

import logging
import os
import random
from argparse import Namespace
from contextlib import chdir
from unittest import mock

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import SCRATCH, SERVER, checked_plan, is_new
from numoe.models.reading import open_model
from numoe_orchestrator.cli.flags import parse, parser_for
from numoe_orchestrator.cli.llama_options import OPTIONS
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.reply_defaults import defaults_from, diffusion_flags_from, template_from
from numoe_orchestrator.cli.serve_settings import served_deployment
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.planner.profiled_model import ProfiledModel

MAX_BYTES = edits.MAX_BYTES
_COMMANDS = ("serve", "run", "plan", "bench")
_FLAGS_THAT_EXIT = {"-h", "--help", "--usage", "--version"}
_OWN_FLAGS = {command: sorted(set(parser_for(command).flags) - _FLAGS_THAT_EXIT) for command in _COMMANDS}
_LLAMA_FLAGS = sorted({flag for option in OPTIONS for flag in option.flags} - _FLAGS_THAT_EXIT)
_VARIABLES = sorted({"LLAMA_ARG_" + option.variable.replace("!", "NO_") for option in OPTIONS})
_VALUES = [
    *edits.words_in("orchestrator/*/config/choices.py"),
    *(value for option in OPTIONS for value in option.when),
    *("0-3", "1,2", "0-48+16", "1-64*2", "3/1", "ff", "1GiB", "7+1", "7-inf", "a:0.5", "{}", '{"a": [1]}', "--"),
    *("exps=CPU", "blk\\.[01]\\.=CUDA0", "a.b=int:1", "top_k;temperature", "kp", ":0", "http://localhost", "~a"),
]
_MODEL = tiny_models() / "granitemoe.gguf"

logging.disable(logging.WARNING)


def seeds() -> list[bytes]:
    return edits.unedited(_COMMANDS)


def try_input(data: bytes) -> None:
    command, rngs = edits.seed_and_edits(data, _COMMANDS)
    words = [command, "-m", str(_MODEL)]
    variables = {}
    for rng in rngs:
        value = _some_value(rng)
        flag = rng.choice(_OWN_FLAGS[command] if rng.random() < 0.7 else _LLAMA_FLAGS)
        match rng.randrange(8):
            case 0:
                variables[rng.choice(_VARIABLES)] = value
            case 1:
                words.append(flag)
            case 2:
                words.append(f"{flag}={value}")
            case 3:
                words += [flag, value, _some_value(rng)]
            case _:
                words += [flag, value]
    with mock.patch.dict(os.environ, variables), chdir(SCRATCH):
        for variant in parse(words).variants:
            _use(variant.args)


def _some_value(rng: random.Random) -> str:
    """Returns what an argument can be. It has no null, and bytes that are not UTF-8 are Python's lone surrogates."""
    like = rng.choice([1, 4, 64, 0.5, rng.choice(_VALUES), rng.choice(_VALUES)])
    value = like if rng.random() < 0.4 else edits.other_value(like, rng, _VALUES)
    return str(value).replace("\0", "").replace("\ud800", "\udcff")


def _use(args: Namespace) -> None:
    deployment = served_deployment(args) if args.command in ("serve", "plan") else deployment_from(args)
    diffusion_flags_from(args)
    if args.command in ("serve", "run"):
        defaults_from(args)
        template_from(args)
    if is_new(repr(deployment.changed(serve=None))):
        _plan(deployment)


def _plan(deployment: Deployment) -> None:
    model = open_model(_MODEL, changes=deployment.model.changes)
    checked_plan(deployment, ProfiledModel(model), SERVER)
