"""What Windows says of large machines, and the zip for Windows under Wine."""

import json
import signal
import struct
import subprocess
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from numoe import __version__
from numoe.client import Client
from numoe.platform.windows.processor_records import masks_of, read_records
from numoe_worker.backends.gpu.webgpu.adapters import each_card_once
from tests.numoe.models.test_models import EXACT, assert_matches
from tests.numoe.models.test_real_model import GRANITE, downloaded
from tests.support import wine as support
from tests.support.builds import ROOT
from tests.support.faults import deployment
from tests.support.processes import ANY_PORTS, http_get, serving
from tests.worker.backends.gpu.test_gpu import assert_matches as assert_matches_briefly

ENDLESS = {"token_ids": [5, 6, 7], "max_tokens": 3000, "temperature": 0, "ignore_eos": True}


def record(relation, fields, *masks):
    body = fields + b"".join(struct.pack("<QH6x", mask, group) for group, mask in masks)
    return struct.pack("<II", relation, 8 + len(body)) + body


def test_records_tell_of_groups_classes_nodes_and_caches():
    processors = read_records(
        record(0, struct.pack("<BB20xH", 1, 1, 1), (0, 0b11))
        + record(0, struct.pack("<BB20xH", 0, 0, 1), (1, 1 << 63))
        + record(3, bytes(24), (0, 1))
        + record(1, struct.pack("<I18xH", 2, 0), (0, 0b11))
        + record(1, struct.pack("<I18xH", 5, 2), (0, 0b100), (1, 1 << 63))
        + record(2, struct.pack("<BBHII18xH", 3, 16, 64, 32 << 20, 0, 1), (0, 0b11))
    )
    assert processors.cores == [({0, 1}, 1), ({127}, 0)]
    assert processors.nodes == {2: {0, 1}, 5: {2, 127}}
    assert processors.caches == [({0, 1}, 3, 32 << 20)]
    assert masks_of(processors.cpus) == {0: 0b11, 1: 1 << 63}


def test_each_card_is_listed_once():
    def adapter(model, api, kind="DiscreteGPU"):
        return SimpleNamespace(info={"vendor_id": 1, "device_id": model, "backend_type": api, "adapter_type": kind})

    built_in, twin, other_twin, lone = (
        adapter(1, "D3D12", "IntegratedGPU"),
        adapter(2, "Vulkan"),
        adapter(2, "Vulkan"),
        adapter(3, "D3D12"),
    )
    listed = [built_in, adapter(2, "D3D12"), adapter(2, "D3D12"), twin, other_twin, lone]
    assert each_card_once(listed) == [twin, other_twin, lone, built_in]


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    return support.unpacked(tmp_path_factory.mktemp("wine"))


def processes_of(wine, word="python.exe"):
    """Only this test's own processes have its folder in their commands."""
    own = (support.windows_path(wine.folder), word)
    found = (each for each in psutil.process_iter(["cmdline", "status"]) if each.info["status"] != psutil.STATUS_ZOMBIE)
    return [each for each in found if all(text in " ".join(each.info["cmdline"] or ()) for text in own)]


@contextmanager
def running(wine, *words, stop=signal.SIGINT, prefix=()):
    """Gives the command's first line. Nothing may outlive the process that the user has started."""
    with wine.start(*words, "--json", prefix=prefix) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield json.loads(line)
            (first,) = processes_of(wine, f"numoe_orchestrator {words[0]}")
            first.send_signal(stop)
            deadline = time.monotonic() + 30
            while processes_of(wine) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert not processes_of(wine)
        finally:
            for left in processes_of(wine):
                with suppress(psutil.NoSuchProcess):
                    left.kill()
            process.kill()


@pytest.mark.slow
class TestUnderWine:
    def test_the_wheel_has_one_library_which_needs_only_windows(self, wine):
        with zipfile.ZipFile(ROOT / f"dist/numoe-{__version__}-py3-none-win_amd64.whl") as wheel:
            assert [name for name in wheel.namelist() if "libnumoe" in name] == ["numoe_native/libnumoe.dll"]
        headers = subprocess.check_output(
            ["x86_64-w64-mingw32-objdump", "-p", *wine.folder.rglob("libnumoe.dll")], text=True
        )
        needed = {line.split()[-1].lower() for line in headers.splitlines() if "DLL Name" in line}
        assert needed == {"kernel32.dll", "msvcrt.dll", "api-ms-win-core-synch-l1-2-0.dll"}

    def test_every_instruction_set_of_this_cpu_is_right(self, wine):
        report = json.loads(wine.output("doctor", "--kernels", "--gpu", "none", "--json"))
        assert {check["isa"] for check in report["kernels"]} == set(report["isas"]) > {"portable"}
        assert all(check["passed"] for check in report["kernels"])

    def test_granite_answers(self, wine):

        words = ("-m", Path(downloaded(GRANITE)), "--gpu", "none", "-c", 512, "--temp", 0, "-n", 30)
        assert "Paris" in wine.output("run", *words, "-p", "What is the capital of France?")

    @pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGINT), (2, signal.SIGKILL)])
    def test_it_serves_and_replaces_a_killed_worker(self, wine, granite, workers, stop):
        words = ("serve", *ANY_PORTS, "-m", granite.gguf, "--gpu", "none", "--cpu-workers", workers, "-c", 4096)
        with running(wine, *words, stop=stop) as ports, Client(ports["grpc"]) as client:
            assert_matches(client, granite.reference, EXACT)
            assert http_get(ports["http"], "/")[0] == 200
            expected = client.generate(**ENDLESS).token_ids
            stream = client.stream(**ENDLESS)
            tokens = list(next(stream).token_ids)
            old = {each.pid for each in client.status().workers}
            processes_of(wine, "--holder")[-1].kill()
            assert tokens + [token for piece in stream for token in piece.token_ids] == expected
            assert {each.pid for each in client.status().workers} != old

    def test_webgpu_is_right_on_vulkan(self, wine, granite):
        subprocess.run(["wineserver", "-w"], env=wine.env, check=True)  # Wine keeps the display that it started with.
        words = ("serve", *ANY_PORTS, "-m", granite.gguf, "--gpu", "webgpu", "-ngl", 99, "--cpu-moe", "-c", 256)
        with running(wine, *words, prefix=("xvfb-run", "-a")) as ports, Client(ports["grpc"]) as client:
            assert "webgpu" in {each.kind for each in client.status().workers}
            assert_matches_briefly(client, granite.reference)

    def test_a_worker_on_windows_serves_with_one_on_linux(self, wine, granite, tmp_path):
        with running(
            wine, "worker", "--listen", "127.0.0.1:0", "--cache", tmp_path / "cache", stop=signal.SIGKILL
        ) as worker:
            file = deployment(tmp_path, granite.gguf, [{}, {"address": worker["address"]}])
            with serving("-f", file) as server:
                assert_matches(server.client, granite.reference, EXACT)

    def test_what_windows_lacks_is_refused_by_name(self, wine, granite, tmp_path):
        with wine.start("serve", *ANY_PORTS, "-m", granite.gguf, "--cache-dir", tmp_path) as process:
            assert "--cache-dir is not available on Windows" in process.communicate()[1]
