"""Parses the command line, runs the command, and turns errors and signals into exit statuses."""

import logging
import os
import signal
import sys
from importlib import import_module
from types import FrameType

from numoe.errors import InputError, NumoeError
from numoe_orchestrator.cli.flags import parse


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _: FrameType | None) -> None:
    # The first signal starts an orderly stop. A second ends the process, and the workers follow it.
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, signal.SIG_DFL)
    raise Interrupted(number)


def main() -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Workers are started with exec.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores are the workers'.
    log = logging.getLogger("numoe_orchestrator")
    log.addHandler(logging.StreamHandler())
    log.handlers[0].setFormatter(logging.Formatter("numoe: %(message)s"))
    log.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    command = None
    try:
        for kind in (signal.SIGINT, signal.SIGTERM):
            signal.signal(kind, _interrupt)
        args = parse(sys.argv[1:])
        command = args.command
        import_module(f"{__package__}.{command}").main(args)
        sys.stdout.flush()
    except NumoeError as error:
        log.error("error: %s", error)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interruption:
        return 0 if command == "serve" else 128 + interruption.number
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
