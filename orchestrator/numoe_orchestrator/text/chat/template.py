"""A chat template, which template_process.py runs."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS

MAX_SECONDS = 3  # of CPU time


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, variables: dict[str, Any]) -> str:
        job = {"source": self.source, "variables": variables, "characters": MAX_TEXT_CHARACTERS, "seconds": MAX_SECONDS}
        with self._turn:
            result = self._ask(json.dumps(job).encode() + b"\n")
        if "error" in result:
            raise InputError(f"The model's chat template failed: {result['error']}")
        return result["text"]

    def close(self) -> None:
        if process := self._process:
            with suppress(OSError), process:
                process.kill()

    def _ask(self, line: bytes) -> dict[str, str]:
        if not self._process or self._process.poll() is not None:
            self.close()
            command, pipe = [sys.executable, "-P", "-m", f"{__package__}.template_process"], subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0
            )
        process = self._process
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(line)
            process.stdin.flush()
            result: dict[str, str] = json.loads(process.stdout.readline())
            return result
        if process.wait() == -signal.SIGPROF:
            return {"error": f"it ran for more than {MAX_SECONDS} s"}
        return {"error": f"its process ended with status {process.returncode}"}
