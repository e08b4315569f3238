"""Runs the real `numoe` command."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from numoe import Client
from tests.support.builds import HERE

NUMOE = Path(sys.executable).with_name("numoe")
ANY_PORTS = ("--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")


class Command(subprocess.Popen):
    """Leaving `with` ends it, so nothing waits for one that hangs."""

    def __exit__(self, *raised):
        self.kill()
        super().__exit__(*raised)

    def finish(self, seconds, input=None):
        """Its output, once it has ended. If it does not, the test fails with its threads' stacks, and its workers'."""
        try:
            return self.communicate(input, seconds)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(self.pid).children(), self):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGABRT)
            pytest.fail(f"{self.args} has not ended in {seconds} s:\n{self.communicate(timeout=10)[1]}")


def start(*words, machine=HERE, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = os.environ | {"PYTHONFAULTHANDLER": "1"} | machine.env
    return Command([*machine.prefix, NUMOE, *map(str, words)], env=env, text=True, **options)


def numoe(*words, machine=HERE, input="", **options):
    with start(*words, machine=machine, stdin=subprocess.PIPE, **options) as process:
        stdout, stderr = process.finish(500, input)
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def with_patch(folder, code):
    """A machine on which `numoe serve` first runs this line."""
    (folder / "sitecustomize.py").write_text(f"import sys\nif 'serve' in sys.orig_argv: {code}")
    return with_python_path(folder)


def with_python_path(folder):
    """A machine whose Python looks in the folder first, and then wherever the tests' Python does."""
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    return HERE.with_env(PYTHONPATH=os.pathsep.join(path for path in paths if path))


def numoe_json(*words, **options):
    result = numoe(*words, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*words, **options):
    """The message of a command that must exit 2 with a short one."""
    result = numoe(*words, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "Traceback" not in result.stderr
    assert len(result.stderr) < 600
    return result.stderr


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def http_get(address, path, token=None):
    request = urllib.request.Request(f"http://{address}{path}", headers={"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@dataclass
class Server:
    process: subprocess.Popen
    grpc: str
    http: str
    client: Client
    metrics: str | None = None
    log: str = ""  # once it has stopped

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(http_get(self.http, "/metrics")[1])
        samples = [
            s for family in families for s in family.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        assert samples, f"no {name} with {labels}"
        return sum(sample.value for sample in samples)


@contextmanager
def serving(*words, machine=HERE, **options):
    with start("serve", "--json", *ANY_PORTS, *words, machine=machine, **options) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            ports = json.loads(line)
            with Client(ports["grpc"], timeout=300) as client:
                yield (server := Server(process, ports["grpc"], ports["http"], client, ports.get("metrics")))
        finally:
            process.terminate()
            stderr = process.finish(40)[1]
            print(stderr, end="", file=sys.stderr)  # Shown if the test fails.
        assert "Traceback" not in stderr, stderr
        server.log = stderr
