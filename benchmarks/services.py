"""Runs `numoe serve` for the length of a measurement."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import NamedTuple

NUMOE = (sys.executable, "-m", "numoe_orchestrator")
_ANY_PORTS = ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")


class Service(NamedTuple):
    grpc: str
    http: str
    pid: int


@contextmanager
def serving(*flags: object) -> Iterator[Service]:
    command = [*NUMOE, "serve", "--json", *_ANY_PORTS, *map(str, flags)]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        assert process.stdout
        try:
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise ChildProcessError(log.read()[-2000:])
            yield Service(json.loads(line)["grpc"], json.loads(line)["http"], process.pid)
        finally:
            process.terminate()
