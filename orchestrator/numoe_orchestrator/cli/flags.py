"""The commands and their flags, in llama.cpp's spelling. Imports nothing that is slow."""

import argparse
import difflib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from numoe import __version__
from numoe.errors import InputError
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.choices import CACHE_TYPES, GPU_KINDS, ISAS, QUANTISATIONS, SPLITS

_LARGEST = 1 << 24
_NEAREST_CACHE_TYPES = {"f32": "f16", "bf16": "f16", "q5_0": "q8_0", "q5_1": "q8_0", "q4_1": "q4_0", "iq4_nl": "q4_0"}
# `Security` reads these from the environment.
_EXPORTED = {f"tls_{x}": f"NUMOE_TLS_{x.upper()}" for x in ("cert", "key", "ca", "client_ca")}

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def _parse_optional(self, word: str) -> Any:
        """Flags match whole, with `_` for `-`. argparse would read `-nr` as `-n r`, and `-ts 3` as `-t s`."""
        name, equals, value = word.partition("=")
        if (flag := name.replace("_", "-")) in self._option_string_actions:
            return super()._parse_optional(flag + equals + value)
        is_flag = name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name
        if is_flag and not self._subparsers and not (name[:2] in self._option_string_actions and name[2:].isdigit()):
            near = difflib.get_close_matches(flag, self._option_string_actions, 1)
            self.error(f"{name} is not a flag of this command" + (f" (did you mean {near[0]}?)" if near else ""))
        return super()._parse_optional(word) if is_flag else None


class _Ignored(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        log.info("%s changes nothing here.", flag)


class _CacheType(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        if (kind := _NEAREST_CACHE_TYPES.get(values.lower(), values.lower())) not in CACHE_TYPES:
            parser.error(f"{flag} {values!r:.40} is not a type of KV cache")
        if kind != values.lower():
            log.info("%s %s is %s here.", flag, values, kind)
        setattr(namespace, self.dest, kind)


def _number(least: int, most: int = _LARGEST) -> Callable[[str], int]:
    def parse_number(text: str) -> int:
        try:
            if least <= (number := int(text)) <= most:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse_number


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(_number(0), text.split(",")))))


def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None
    return text


def _keys(text: str) -> list[str]:
    keys = [key.strip() for key in _text(text).split(",")]
    if not all(keys):
        raise argparse.ArgumentTypeError("a key is empty, perhaps because a variable is not set")
    return keys


def _layers(text: str) -> int | str:
    return text.lower() if text.lower() in ("all", "auto") else _number(-1)(text)


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", type=_text, help="a GGUF file, a Hugging Face folder, or a hub name")
    add("-hf", "-hfr", "--hf-repo", type=_text, metavar="OWNER/NAME[:TYPE]", help="a GGUF on the hub (default: Q4_K_M)")
    add("-f", "--file", type=Path, metavar="YAML", help="a deployment file; flags override it")


def _add_placement(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument_group("placement").add_argument
    add("-t", "--threads", type=_number(-1), metavar="N", help="threads in all (default: one for each core)")
    add(
        "-c",
        "--ctx-size",
        type=_number(0),
        metavar="N",
        help="tokens of KV cache (default: the model's length, or what fits)",
    )
    add("-ub", "--ubatch-size", type=_number(1), metavar="N", help="rows in a step (default: 2048)")
    add("-b", "--batch-size", type=_number(1), metavar="N", help="a cap on -ub")
    add(
        "--cpu-workers",
        type=_number(1, 64),
        metavar="N",
        help="divide the cores among N workers (default: one a NUMA node)",
    )
    add(
        "--numa",
        type=str.lower,
        choices=("distribute", "isolate", "numactl"),
        help="all nodes, the current one, or those inherited (default)",
    )
    add("--quantize", type=str.lower, choices=QUANTISATIONS, help="for safetensors (default: q8_0)")
    add(
        "--isa",
        type=str.lower,
        choices=ISAS,
        metavar="ISA",
        help=f"{', '.join(ISAS)} (default: NUMOE_ISA, or the best)",
    )

    add("--split", type=str.lower, choices=("auto", *SPLITS), help="how CPU workers divide a layer (default: auto)")
    add("-nr", "--no-repack", dest="repack", action="store_const", const=False, help="map the file, and do not pack it")
    add("--expert-profile", metavar="FILE", help="from --save-profile: puts the most used experts on the GPU")
    add("-ctk", "--cache-type-k", action=_CacheType, metavar="TYPE", help="of cached keys: f16 (default), q8_0, q4_0")
    add("-ctv", "--cache-type-v", action=_CacheType, metavar="TYPE", help="the same for values")
    add("--connect-timeout", type=_number(0), default=0, metavar="SECONDS", help="to wait for remote workers to start")
    _add_gpu_placement(parser)
    _add_tls(parser)

    ignored: dict[str, Any] = {"action": _Ignored, "help": argparse.SUPPRESS}
    add("--jinja", "--no-mmap", nargs=0, **ignored)
    add("-fa", "--flash-attn", nargs="?", **ignored)
    add("-lm", "--load-mode", "--prio", **ignored)


def _add_gpu_placement(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("GPU placement (default: whatever fits, attention first)").add_argument
    add("--gpu", type=str.lower, choices=(*GPU_KINDS, "none"), help="default: the best that works")
    add(
        "-ngl",
        "--n-gpu-layers",
        "--gpu-layers",
        type=_layers,
        metavar="N",
        help="the output layer and the last N-1 blocks",
    )
    add("-cmoe", "--cpu-moe", action="store_true", help="keep routed experts on the CPU")
    add("-ncmoe", "--n-cpu-moe", type=_number(0), metavar="N", help="the same for blocks 0 to N-1")
    add(
        "-ot",
        "--override-tensor",
        type=_text,
        action="append",
        metavar="REGEX=TARGET",
        help="TARGET is CPU, CUDA0 or a worker",
    )
    add("-ts", "--tensor-split", metavar="N,N", help="each GPU's proportion of the blocks")
    add("--no-host", "--amx", action="store_const", const=True, help="pack the CPU's weights")
    add(
        "--host-buffers",
        dest="no_host",
        action="store_const",
        const=False,
        help="stream them to the GPU for long steps",
    )
    add("--offload-rows", type=_number(1), metavar="N", help="the shortest step that streams")

    add = parser.add_argument_group("guessing tokens (default: from the text so far, where that pays)").add_argument
    add("-md", "--model-draft", type=_text, metavar="MODEL", help="a small model that guesses too")
    add("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", type=_layers, metavar="N", help="its -ngl")
    add("-cmoed", "--cpu-moe-draft", action="store_true", help="its --cpu-moe")
    add("-ncmoed", "--n-cpu-moe-draft", type=_number(0), metavar="N", help="its --n-cpu-moe")
    add(
        "--draft-max",
        "--draft",
        "--draft-n",
        type=_number(0, 63),
        default=16,
        metavar="N",
        help="0 is off (default: 16)",
    )
    add("--draft-min", "--draft-n-min", type=_number(0, 63), default=0, metavar="N", help="whatever it costs")


def _add_tls(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TLS, with PEM files (default: NUMOE_TLS_CERT and so on)").add_argument
    add(
        "--tls-cert",
        "--ssl-cert-file",
        metavar="FILE",
        help="for the ports that this opens, and those that ask for one",
    )
    add("--tls-key", "--ssl-key-file", metavar="FILE", help="its key")
    add("--tls-ca", metavar="FILE", help="calls to the service or to workers use TLS, and trust this")
    add("--tls-client-ca", metavar="FILE", help="callers must have a certificate that this has signed")


def _add_opt_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--insecure-no-auth", action="store_true", help="listen beyond loopback with no token or mutual TLS"
    )


def _add_client(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grpc", type=_address, metavar="HOST:PORT", help="default: 127.0.0.1:50051")
    _add_tls(parser)


def _add_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", type=_address, required=True, metavar="HOST:PORT", help="the address that a deployment names")
    add("--models", type=Path, metavar="FOLDER", help="where it has its own copies of models, if any")
    add("--cache", type=Path, metavar="FOLDER", help="for the parts that it is sent (default: ~/.cache/numoe)")
    add("--cache-size", metavar="SIZE", help="its limit, like 500GiB (default: twice the memory)")
    add("-t", "--threads", type=_number(-1), metavar="N", help="default: one for each core")
    add("--isa", type=str.lower, choices=ISAS, metavar="ISA", help="default: NUMOE_ISA, or the deployment's")
    add("--until-input-ends", action="store_true", help="stop when standard input closes")
    parser.set_defaults(numa=None)
    _add_opt_out(parser)
    _add_tls(parser)


def _add_apply(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", type=Path, metavar="YAML", help="default: the one in force, on all its workers")
    parser.add_argument("--rebalance", action="store_true", help="place experts by the service's own counts")
    _add_client(parser)


def _add_template(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add("--chat-template-file", type=Path, metavar="FILE", help="Jinja, instead of the model's own")
    add("--chat-template-kwargs", type=_text, metavar="JSON", help='its variables, like {"enable_thinking": false}')


def _add_save_profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-profile", type=Path, metavar="FILE", help="write how often each expert was chosen")


def _add_sampling(parser: argparse.ArgumentParser, title: str) -> None:
    add = parser.add_argument_group(title).add_argument
    add(
        "--temp",
        "--temperature",
        dest="temperature",
        type=float,
        metavar="T",
        help="0 is greedy (default: the file's, or 0.8)",
    )
    add("--top-k", type=_number(-1), metavar="N", help="0 is off (default: 40)")
    add("--top-p", type=float, metavar="P", help="1 is off (default: 0.95)")
    add("--min-p", type=float, metavar="P", help="0 is off (default: 0.05)")
    add("--repeat-penalty", type=float, metavar="X", help="default: 1")
    add("--frequency-penalty", type=float, metavar="X", help="default: 0")
    add("--presence-penalty", type=float, metavar="X", help="default: 0")
    add("--repeat-last-n", type=_number(0), metavar="N", help="tokens that the penalties see (default: 64)")
    add("-s", "--seed", type=_number(-1, (1 << 64) - 1), metavar="N", help="default: random")


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", type=_text, metavar="TEXT", help="without it, chat")
    add("-sys", "--system-prompt", type=_text, metavar="TEXT")
    add("-n", "--predict", "--n-predict", type=_number(-1), metavar="N", help="the most tokens of a reply")
    add("-no-cnv", "--no-conversation", action="store_true", help="continue the text, with no chat template")
    add("--ignore-eos", action="store_true", help="go on after the end of a turn")
    _add_save_profile(parser)
    _add_template(parser)
    _add_placement(parser)
    _add_sampling(parser, "sampling")


def _add_serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--grpc", type=_address, metavar="HOST:PORT", help="default: 127.0.0.1:50051")
    add("--http", type=_address, metavar="HOST:PORT", help="/v1, /metrics and /health (default: 127.0.0.1:8080)")
    add("--metrics-listen", type=_address, metavar="HOST:PORT", help="moves /metrics to a port that needs no token")
    _add_opt_out(parser)
    add("--host", type=_text, help="the host of --http")
    add("--port", type=_number(0, 65535), help="the port of --http")
    add("-a", "--alias", type=_text, metavar="NAME", help="the model's name in replies and metrics")
    add("--api-key", type=_keys, action="extend", metavar="KEY,KEY", help="calls need one (default: NUMOE_TOKEN)")
    add(
        "--cors-origin",
        type=_text,
        action="append",
        metavar="ORIGIN",
        help="a web page that may call, beyond localhost",
    )
    add(
        "-np",
        "--parallel",
        type=_number(-1, 128),
        metavar="N",
        help="the most requests that run together (default: 128)",
    )
    add("--max-queue", type=_number(0, 65536), metavar="N", help="the most that wait besides (default: 1024)")
    add("--request-timeout", type=_number(1), metavar="SECONDS", help="the longest that one may take (default: any)")
    add("--drain-timeout", type=_number(0), default=25, metavar="SECONDS", help="given them at SIGTERM (default: 25)")
    add(
        "-n", "--predict", "--n-predict", type=_number(-1), metavar="N", help="max_tokens, where a request does not say"
    )
    _add_template(parser)
    _add_placement(parser)
    _add_sampling(parser, "sampling, where a request does not say")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--n-prompt", type=_lengths, metavar="N,N", help="prompt tokens (default: 512, and 64 too in a sweep)")
    add("-n", "--n-gen", type=_number(0), default=128, metavar="N", help="generated tokens a sequence (default: 128)")
    add("-d", "--n-depth", type=_number(0), default=0, metavar="N", help="tokens already in the context (default: 0)")
    add("-r", "--repetitions", type=_number(1, 1000), default=3, metavar="N", help="after one to warm up (default: 3)")
    add(
        "--parallel",
        dest="sequences",
        type=_number(1, 128),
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
    _add_placement(parser)


def _add_load(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_client(parser)
    add("--parallel", type=_number(1, 1024), default=8, metavar="N", help="clients (default: 8)")
    add("-r", "--requests", type=_number(1, 100000), default=4, metavar="N", help="for each client (default: 4)")
    add("-p", "--n-prompt", type=_number(1), default=256, metavar="N", help="random prompt tokens (default: 256)")
    add("--shared", type=_number(0), default=0, metavar="N", help="more, that all prompts start with (default: 0)")
    add("-n", "--n-gen", type=_number(1), default=128, metavar="N", help="generated tokens (default: 128)")


def _add_perplexity(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help="scored in chunks of -c tokens (default: 512)"
    )
    parser.add_argument("--chunks", type=_number(-1), default=-1, metavar="N", help="stop after N chunks")
    _add_save_profile(parser)
    _add_placement(parser)


def _add_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hardware", type=Path, metavar="YAML", help="plan for the machine that this describes")
    parser.add_argument("--write", type=Path, metavar="YAML", help="save the plan's settings as a new deployment file")
    _add_placement(parser)


def _add_status(parser: argparse.ArgumentParser) -> None:
    _add_client(parser)
    _add_save_profile(parser)


def _add_tokenize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    _add_model(parser)


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernels", action="store_true", help="check every operation against a reference")
    parser.add_argument("--isa", type=str.lower, choices=ISAS, metavar="ISA", help="as for the other commands")
    parser.add_argument("--gpu", type=str.lower, choices=(*GPU_KINDS, "none"), help="default: any that the machine has")


_COMMANDS = {
    "run": ("Stream a reply to a prompt, or chat.", _add_run),
    "serve": ("Serve gRPC, the OpenAI and Anthropic APIs, and metrics, until SIGTERM.", _add_serve),
    "worker": ("Be a worker for an orchestrator on another host.", _add_worker),
    "apply": ("Move a running service to a new placement. Needs NUMOE_ADMIN_TOKEN.", _add_apply),
    "plan": ("Show the placement, its memory and its estimated speed. Loads no weights.", _add_plan),
    "bench": ("Measure prompt and generation speed, as llama-bench does.", _add_bench),
    "load": ("Measure a running service's throughput and waiting times, with many clients.", _add_load),
    "perplexity": ("Measure perplexity on a text, as llama-perplexity does.", _add_perplexity),
    "status": ("Show a running service and its workers.", _add_status),
    "tokenize": ("Print a text's token ids. Needs no weights.", _add_tokenize),
    "doctor": ("Show the CPU, NUMA nodes and GPUs, and why AMX is on or off.", _add_doctor),
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="numoe", description="Runs mixture-of-experts language models fast on CPUs.")
    parser.add_argument("--version", action="version", version=f"numoe {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, add_flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, usage="%(prog)s [flags]")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        add_flags(command)
    args = parser.parse_args(words or ["--help"])
    if "isa" in args and not args.isa:
        args.isa = os.environ.get("NUMOE_ISA", "").strip().lower() or None
        if args.isa not in (None, *ISAS):
            raise InputError(f"NUMOE_ISA is {args.isa!r}, but must be one of {', '.join(ISAS)}.")
    for flag, variable in _EXPORTED.items():
        if vars(args).get(flag) == "":
            raise InputError(f"--{flag.replace('_', '-')} is empty, perhaps because a variable is not set.")
        if vars(args).get(flag):
            os.environ[variable] = vars(args)[flag]
    return args
