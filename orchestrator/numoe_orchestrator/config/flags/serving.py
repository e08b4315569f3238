"""The flags of `numoe serve`. This imports nothing that is slow."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from numoe_orchestrator.config.choices import POOLINGS
from numoe_orchestrator.config.flags.parsing import address, number, text
from numoe_orchestrator.config.flags.replies import add_reply_flags
from numoe_orchestrator.config.flags.shared import add_key_flags, add_opt_out_flag, add_placement_flags


def add_serve_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--grpc", type=address, metavar="HOST:PORT", help="default: 127.0.0.1:50051")
    add("--http", type=address, metavar="HOST:PORT", help="/v1, /metrics and /health (default: 127.0.0.1:8080)")
    add("--metrics-listen", type=address, metavar="HOST:PORT", help="moves /metrics to a port that needs no token")
    add_opt_out_flag(parser)
    add("--host", type=text, help="the host of --http")
    add("--port", type=number(0, 65535), help="the port of --http")
    add("-a", "--alias", type=text, metavar="NAME", help="the model's name in replies and metrics")
    add_key_flags(parser, "calls need one (default: NUMOE_TOKEN and LLAMA_API_KEY)")
    add("--api-key-env", type=text, metavar="NAME", help="the same, from a variable of the environment")
    add(
        "--cors-origin",
        type=text,
        action="append",
        metavar="ORIGIN",
        help="a web page that may call, beyond localhost",
    )
    add(
        "-np",
        "--parallel",
        type=number(-1, 128),
        metavar="N",
        help="the most requests that run together (default: 128)",
    )
    add("--max-queue", type=number(0, 65536), metavar="N", help="the most that wait besides (default: 1024)")
    add("--request-timeout", type=number(1), metavar="SECONDS", help="the longest that one may take (default: any)")
    add(
        "--drain-timeout",
        type=number(0),
        default=25,
        metavar="SECONDS",
        help="for requests to end at SIGTERM (default: 25)",
    )
    add("--cache-dir", "--slot-save-path", type=Path, metavar="DIR", help="keep the prefix cache here across restarts")
    add("--cache-disk", metavar="SIZE", help="the most that it holds (default: 32GiB)")
    add("--prefill-assistant", action=BooleanOptionalAction, default=True, help="continue a last assistant message")
    add("--slots", action=BooleanOptionalAction, default=True, help="serve /slots")
    add("--metrics", action="store_true", help="add llama-server's names to /metrics")
    add("--log-disable", action="store_true", help="log only errors")
    add("--log-format", type=str.lower, choices=("text", "json"), default="text", help="default: text")
    add("--webui", "--ui", action=BooleanOptionalAction, default=True, help="serve the page at /")
    _add_flags_for_models(parser)
    add_placement_flags(parser)
    add_reply_flags(parser)


def _add_flags_for_models(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("several models, and embeddings").add_argument
    add("--models-dir", type=text, metavar="DIR", help="a folder of models, which load when requests name them")
    add(
        "--models-max",
        type=number(0, 256),
        default=4,
        metavar="N",
        help="the most that are loaded at once, or 0 for all that fit (default: 4)",
    )
    add(
        "--sleep-idle-seconds",
        type=number(-1, 1 << 30),
        metavar="SECONDS",
        help="unload a model that has had no request for this long (default: never)",
    )
    add("--embeddings", "--embedding", action="store_true", help="embed with models that were not made for it too")
    add("--pooling", type=str.lower, choices=POOLINGS, help="default: the model's own, or last")
