"""The terminal, and the signals that come from it."""

import signal
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def on_hangup(action: Callable[[], None]) -> None:
    signal.signal(signal.SIGHUP, lambda *_: action())


def prepare_console() -> None:
    """Makes the standard streams fit for any text, and for escape sequences. Here the locale says all that."""
