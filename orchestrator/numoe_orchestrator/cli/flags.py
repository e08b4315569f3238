"""The commands and their flags, in llama.cpp's spelling. This imports nothing that is slow."""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from numoe import __version__
from numoe.errors import InputError
from numoe_orchestrator.cli.bench_lists import Variant, combinations_in
from numoe_orchestrator.cli.command_line import CommandLine, Flag
from numoe_orchestrator.config.choices import GPU_KINDS, ISAS
from numoe_orchestrator.config.flags.parsing import FlagParser, address, counts, number, prompt_and_reply, text
from numoe_orchestrator.config.flags.replies import add_diffusion_flags, add_reply_flags
from numoe_orchestrator.config.flags.serving import add_serve_flags
from numoe_orchestrator.config.flags.shared import (
    add_client_flags,
    add_key_flags,
    add_model_flags,
    add_opt_out_flag,
    add_placement_flags,
    add_save_profile_flag,
    add_tls_flags,
)

_READ_LLAMA_VARIABLES = ("run", "serve", "plan")
_REQUIRED_FLAGS = {"worker": "--listen", "perplexity": "--text", "tokenize": "--text"}
_CLIENT_KEY_HELP = "the service's (default: NUMOE_TOKEN or LLAMA_API_KEY)"
_TLS_VARIABLES = {
    "tls_cert": "NUMOE_TLS_CERT",
    "tls_key": "NUMOE_TLS_KEY",
    "tls_ca": "NUMOE_TLS_CA",
    "tls_client_ca": "NUMOE_TLS_CLIENT_CA",
}


def _add_worker(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", type=address, metavar="HOST:PORT", help="the address that a deployment names")
    add("--models", type=Path, metavar="FOLDER", help="where it has its own copies of models, if any")
    add("--cache", type=Path, metavar="FOLDER", help="for the weights that it is sent (default: ~/.cache/numoe)")
    add("--cache-size", metavar="SIZE", help="its limit, like 500GiB (default: twice the memory)")
    add("-t", "--threads", type=number(-1), metavar="N", help="default: one for each core")
    add("--isa", type=str.lower, choices=ISAS, metavar="ISA", help="default: NUMOE_ISA, or the deployment's")
    add("--until-input-ends", action="store_true", help="stop when standard input closes")
    add_opt_out_flag(parser)
    add_tls_flags(parser)


def _add_apply(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--file", type=Path, metavar="YAML", help="default: the one in force, on all its workers")
    parser.add_argument("--rebalance", action="store_true", help="place experts by the service's own counts")
    parser.add_argument("--dry-run", action="store_true", help="show what would move, and change nothing")
    add_client_flags(parser)


def _add_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", type=text, metavar="TEXT", help="without it, chat")
    add("--prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="an image that goes with the prompt")
    add("-sys", "--system-prompt", type=text, metavar="TEXT")
    add("-sysf", "--system-prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    add("-e", "--escape", action="store_true", help="read \\n and the like in those two texts")
    add("-cnv", "--conversation", action="store_true", help="chat on after the prompt")
    add("-st", "--single-turn", action="store_true", help="end the chat after one reply")
    add("-no-cnv", "--no-conversation", action="store_true", help="continue the text, with no chat template")
    add("-np", "--parallel", type=number(-1, 128), help=SUPPRESS)
    add("--log-disable", action="store_true", help="log only errors")
    add_save_profile_flag(parser)
    add_placement_flags(parser)
    add("--diffusion-visual", action="store_true", help="show a diffusion model's text as it takes shape")
    add_reply_flags(parser)


def _add_bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "As in llama-bench, a flag may list values, like -t 4,8 or -ngl 0-48+16. Every combination runs."
    add(
        "-p",
        "--n-prompt",
        type=counts,
        action="extend",
        metavar="N,N",
        help="prompt tokens (default: 512, and 64 too in a sweep)",
    )
    add("-n", "--n-gen", type=counts, action="extend", metavar="N,N", help="generated tokens a sequence (default: 128)")
    add(
        "-pg",
        type=prompt_and_reply,
        action="append",
        default=[],
        metavar="PP,TG",
        help="a prompt and its reply together",
    )
    add("-d", "--n-depth", type=number(0), default=0, metavar="N", help="tokens already in the context (default: 0)")
    add("-o", "--output", type=str.lower, choices=("md", "json", "jsonl", "csv"), help="as llama-bench (default: md)")
    add("-r", "--repetitions", type=number(1, 1000), default=3, metavar="N", help="after one to warm up (default: 3)")
    add(
        "--parallel",
        dest="sequences",
        type=number(1, 128),
        default=1,
        metavar="N",
        help="sequences generated together",
    )
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="repeat for each value, as in no_host=true,false",
    )
    add("--profile", action="store_true", help="show the time of each operation, beside the machine's limits")
    add_placement_flags(parser)
    add_diffusion_flags(parser)


def _add_load(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_client_flags(parser)
    add_key_flags(parser, _CLIENT_KEY_HELP)
    add("--parallel", type=number(1, 1024), default=8, metavar="N", help="clients (default: 8)")
    add("-r", "--requests", type=number(1, 100000), default=4, metavar="N", help="for each client (default: 4)")
    add("-p", "--n-prompt", type=number(1), default=256, metavar="N", help="random prompt tokens (default: 256)")
    add("--shared", type=number(0), default=0, metavar="N", help="more, that all prompts start with (default: 0)")
    add("-n", "--n-gen", type=number(1), default=128, metavar="N", help="generated tokens (default: 128)")


def _add_perplexity(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", help="scored in chunks of -c tokens (default: 512)")
    parser.add_argument("--chunks", type=number(-1), default=-1, metavar="N", help="stop after N chunks")
    add_save_profile_flag(parser)
    add_placement_flags(parser)


def _add_plan(parser: ArgumentParser) -> None:
    parser.add_argument("--hardware", type=Path, metavar="YAML", help="plan for the machine that this describes")
    parser.add_argument("--write", type=Path, metavar="YAML", help="save the plan's settings as a new deployment file")
    add_serve_flags(parser)


def _add_status(parser: ArgumentParser) -> None:
    parser.add_argument("--export", action="store_true", help="print a deployment file that gives this service again")
    add_client_flags(parser)
    add_key_flags(parser, _CLIENT_KEY_HELP)
    add_save_profile_flag(parser)


def _add_tokenize(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE")
    add_model_flags(parser)


def _add_doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--kernels", action="store_true", help="check every operation against a reference")
    parser.add_argument("--isa", type=str.lower, choices=ISAS, metavar="ISA", help="as for the other commands")
    parser.add_argument("--gpu", type=str.lower, choices=(*GPU_KINDS, "none"), help="default: any that the machine has")


_COMMANDS = {
    "run": ("Stream a reply to a prompt, or chat.", _add_run),
    "serve": ("Serve gRPC, the OpenAI and Anthropic APIs, and metrics, until SIGTERM.", add_serve_flags),
    "worker": ("Be a worker for an orchestrator on another host.", _add_worker),
    "apply": ("Move a running service to a new placement or model. Needs NUMOE_ADMIN_TOKEN.", _add_apply),
    "plan": ("Show a `serve` line's placement, its memory and its estimated speed. Loads no weights.", _add_plan),
    "bench": ("Measure prompt and generation speed, as llama-bench does.", _add_bench),
    "load": ("Measure a running service's throughput and waiting times, with many clients.", _add_load),
    "perplexity": ("Measure perplexity on a text, as llama-perplexity does.", _add_perplexity),
    "status": ("Show a running service and its workers.", _add_status),
    "tokenize": ("Print a text's token ids. Needs no weights.", _add_tokenize),
    "doctor": ("Show the CPU, NUMA nodes and GPUs, and why AMX is on or off.", _add_doctor),
}


def parse(words: list[str]) -> Namespace:
    """The flags of `bench` may list values. The result has the first combination, and all of them in `variants`."""
    top_parser = FlagParser(prog="numoe", description="Runs mixture-of-experts language models fast on CPUs.")
    top_parser.add_argument("--version", action="version", version=f"numoe {__version__}")
    commands = top_parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, _) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = top_parser.parse_args(words[:1] or ["--help"]).command

    line = CommandLine(command, parser_for(command))
    typed = line.flags_in(words[1:])
    if command == "bench":
        variants = [Variant(settings, line.parsed(flags)) for settings, flags in combinations_in(line, typed)]
    else:
        inherited = line.flags_from(os.environ, typed) if command in _READ_LLAMA_VARIABLES else []
        translated: list[Flag] = []
        for flag in (*inherited, *typed):
            translated += line.translated(flag)
        variants = [Variant({}, line.parsed(translated))]
    line.report()
    for variant in variants:
        _complete(variant.args, command)
    return Namespace(**vars(variants[0].args), variants=variants)


def parser_for(command: str) -> FlagParser:
    summary, add_flags = _COMMANDS[command]
    parser = FlagParser(prog=f"numoe {command}", description=summary, usage="%(prog)s [flags]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_flags(parser)
    return parser


def _complete(args: Namespace, command: str) -> None:
    args.command = command
    required = _REQUIRED_FLAGS.get(command)
    if required and getattr(args, required.removeprefix("--")) is None:
        hint = " -f names a deployment file." if getattr(args, "file", None) else ""
        raise InputError(f"{required} is required.{hint} See `numoe {command} --help`.")
    if "isa" in args and not args.isa:
        args.isa = _isa_from_environment()
    export_settings(args)


def export_settings(args: Namespace) -> None:
    """Sets the variables that stand for some of the flags."""
    _export_tls_flags(args)
    # huggingface_hub reads these variables.
    if getattr(args, "hf_token", None):
        os.environ["HF_TOKEN"] = args.hf_token
    if getattr(args, "offline", False):
        os.environ["HF_HUB_OFFLINE"] = "1"


def _isa_from_environment() -> str | None:
    isa = os.environ.get("NUMOE_ISA", "").strip().lower()
    if not isa:
        return None
    if isa not in ISAS:
        raise InputError(f"NUMOE_ISA is {isa!r}, but must be one of {', '.join(ISAS)}.")
    return isa


def _export_tls_flags(args: Namespace) -> None:
    """`Security` reads these from the environment, both here and in the workers that this process starts."""
    for name, variable in _TLS_VARIABLES.items():
        value = getattr(args, name, None)
        if value == "":
            raise InputError(f"--{name.replace('_', '-')} is empty, perhaps because a variable is not set.")
        if value:
            os.environ[variable] = value
