"""Parses the command line, runs the command, and turns errors and signals into exit statuses."""

import errno
import logging
import os
import signal
import sys
from importlib import import_module
from types import FrameType

from numoe.errors import InputError, NumoeError
from numoe.platform.console import STOP_SIGNALS, prepare_console
from numoe_orchestrator.cli.flags import parse
from numoe_orchestrator.cli.logs import log_only_errors, start_logging

_SIGNAL_STATUS = 128  # A shell adds a signal's number to this.
_BROKEN_PIPE_STATUS = 141  # A shell gives this for SIGPIPE.
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger("numoe_orchestrator")


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def main() -> int:
    _prepare_process()
    command = None
    try:
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, _interrupt)
        args = parse(sys.argv[1:])
        command = args.command
        if getattr(args, "log_disable", False):
            log_only_errors()
        import_module(f"{__package__}.{command}").main(args)
        sys.stdout.flush()
    except NumoeError as error:
        log.error("error: %s", error)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interruption:
        if command == "serve":
            return 0  # A signal is how a service is meant to end.
        return _SIGNAL_STATUS + interruption.signal_number
    except BrokenPipeError:
        _drop_output()
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM:
            raise
        _drop_output()
        log.error("error: Cannot write %s: %s.", error.filename or "the output", error.strerror)
        return 1
    return 0


def _drop_output() -> None:
    """Python flushes standard output again as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _prepare_process() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Workers are started with exec.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores are the workers'.
    prepare_console()
    start_logging()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]


def _interrupt(signal_number: int, _: FrameType | None) -> None:
    # The first signal starts an orderly stop. A second ends the process, and the workers follow it.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_DFL)
    raise Interrupted(signal_number)
