"""Sets up the log, which goes to standard error."""

import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

_MOST_WAITING_LINES = 4096
_FLUSH_SECONDS = 1

_root = logging.getLogger("numoe_orchestrator")


class _NeverBlockingHandler(logging.Handler):
    """A service must go on when nobody reads its log. Lines that find the queue full are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING_LINES)
        self._writer = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_FLUSH_SECONDS)
        super().close()

    def _write_lines(self) -> None:
        """Writes to the descriptor, since Python cannot exit while a thread holds the lock of sys.stderr."""
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))


class _ServiceFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        message = super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname:<7} {message}"
        fields = getattr(record, "fields", {})
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **fields})


def start_logging() -> None:
    _use(logging.StreamHandler(), logging.Formatter("numoe: %(message)s"))
    _root.setLevel(logging.INFO)
    logging.getLogger("numoe_orchestrator.requests").setLevel(logging.WARNING)


def log_as_a_service(log_format: str) -> None:
    _use(_NeverBlockingHandler(), _ServiceFormatter(as_json=log_format == "json"))
    logging.getLogger("numoe_orchestrator.requests").setLevel(logging.NOTSET)


def log_only_errors() -> None:
    _root.setLevel(logging.ERROR)


def _use(handler: logging.Handler, formatter: logging.Formatter) -> None:
    handler.setFormatter(formatter)
    _root.handlers = [handler]
