"""A chat template. It renders in processes of its own, which run template_process.py."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from numoe.errors import InputError, UnavailableError
from numoe.platform.process_limits import OUT_OF_CPU_TIME
from numoe.platform.processes import start_child
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS

MAX_CPU_SECONDS = 3
_IDLE_PROCESSES = 2  # This many processes are kept for later requests.

_Process = subprocess.Popen[bytes]


class TemplateRefusal(InputError):
    """The template has raised an error, and so may take another conversation."""


class Template:
    """Each thread that renders has a process to itself, so a slow conversation holds up no other."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._is_closed = False

    def render(self, variables: dict[str, Any]) -> str:
        job = {
            "source": self.source,
            "variables": variables,
            "max_characters": MAX_TEXT_CHARACTERS,
            "max_seconds": MAX_CPU_SECONDS,
        }
        process = self._take_process()
        try:
            result = _run(process, job)
        finally:
            self._give_back(process)
        if "refusal" in result:
            raise TemplateRefusal(f"The model's chat template failed: {result['refusal']}")
        if "error" in result:
            raise InputError(f"The model's chat template failed: {result['error']}")
        return result["text"]

    def close(self) -> None:
        """Also ends the renderings that are under way."""
        with self._lock:
            self._is_closed = True
            for process in self._busy:
                process.kill()
            while self._idle:
                _end(self._idle.pop())

    def _take_process(self) -> _Process:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("The service is stopping.")
            while self._idle and self._idle[-1].poll() is not None:
                _end(self._idle.pop())
            process = self._idle.pop() if self._idle else _start()
            self._busy.add(process)
            return process

    def _give_back(self, process: _Process) -> None:
        with self._lock:
            self._busy.remove(process)
            if not self._is_closed and len(self._idle) < _IDLE_PROCESSES:
                self._idle.append(process)
                return
        _end(process)


def _start() -> _Process:
    return start_child(
        [sys.executable, "-P", "-m", f"{__package__}.template_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _run(process: _Process, job: dict[str, Any]) -> dict[str, str]:
    """The result has one key: "text", "refusal", or "error" where the template has broken a limit."""
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(json.dumps(job).encode() + b"\n")
        process.stdin.flush()
        result: dict[str, str] = json.loads(process.stdout.readline())
    except (OSError, ValueError):
        status = process.wait()
        if status == OUT_OF_CPU_TIME:
            return {"error": f"it ran for more than {MAX_CPU_SECONDS} s"}
        return {"error": f"its process ended with status {status}"}
    return result


def _end(process: _Process) -> None:
    # Leaving the process's context closes its pipes and waits for it.
    with suppress(OSError), process:
        process.kill()
