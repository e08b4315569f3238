"""The console, and the signals that come from it."""

import ctypes
import io
import signal
import sys
from collections.abc import Callable

from numoe.platform.windows.api import attempt

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)  # Closing the console sends the last.

_STANDARD_OUTPUT = -11
_ESCAPE_SEQUENCES = 4


def on_hangup(action: Callable[[], None]) -> None:
    """Windows has no such signal."""


def prepare_console() -> None:
    """A console takes Unicode anyway, but pipes and files would get a code page that lacks most characters."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    output = attempt("GetStdHandle", _STANDARD_OUTPUT)
    mode = ctypes.c_uint32()
    if attempt("GetConsoleMode", output, ctypes.byref(mode)):
        attempt("SetConsoleMode", output, mode.value | _ESCAPE_SEQUENCES)
