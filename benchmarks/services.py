"""Runs `numoe serve` for the length of a measurement."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import NamedTuple

from benchmarks.commands import NUMOE_MODULE

_ANY_PORTS = ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")


class RunningService(NamedTuple):
    grpc: str
    http: str
    pid: int


@contextmanager
def serving(*flags: object) -> Iterator[RunningService]:
    """Raises ChildProcessError, with the end of the service's log, if the service does not start."""
    command = [*NUMOE_MODULE, "serve", "--json", *_ANY_PORTS, *map(str, flags)]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        assert process.stdout
        try:
            line = process.stdout.readline()
            if not line:
                log.seek(0)
                raise ChildProcessError(log.read()[-2000:])
            addresses = json.loads(line)
            yield RunningService(addresses["grpc"], addresses["http"], process.pid)
        finally:
            process.terminate()
