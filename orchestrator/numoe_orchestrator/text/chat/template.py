"""A chat template. It renders in a process of its own, which runs template_process.py."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from numoe.errors import InputError
from numoe.platform.process_limits import OUT_OF_CPU_TIME
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS

MAX_CPU_SECONDS = 3


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        self._lock = threading.Lock()  # The process does one job at a time.
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, variables: dict[str, Any]) -> str:
        job = {
            "source": self.source,
            "variables": variables,
            "max_characters": MAX_TEXT_CHARACTERS,
            "max_seconds": MAX_CPU_SECONDS,
        }
        with self._lock:
            result = self._run(job)
        if "error" in result:
            raise InputError(f"The model's chat template failed: {result['error']}")
        return result["text"]

    def close(self) -> None:
        process = self._process
        if process is None:
            return
        # Leaving the process's context closes its pipes and waits for it.
        with suppress(OSError), process:
            process.kill()

    def _run(self, job: dict[str, Any]) -> dict[str, str]:
        """Returns {"text": ...} or {"error": ...}."""
        line = json.dumps(job).encode() + b"\n"
        process = self._running_process()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(line)
            process.stdin.flush()
            result: dict[str, str] = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            status = process.wait()
            if status == OUT_OF_CPU_TIME:
                return {"error": f"it ran for more than {MAX_CPU_SECONDS} s"}
            return {"error": f"its process ended with status {status}"}
        return result

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.template_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,  # A Ctrl-C at the terminal must not reach it.
            )
        return self._process
