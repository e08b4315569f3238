"""Hub names, against a small imitation of the hub on loopback."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import builds
from tests.support.processes import numoe, numoe_json, refusal

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        files, path, status = self.server.files, self.path.partition("?")[0], 200
        if match := re.fullmatch(r"/owner/name/resolve/\w+/(.*)", path):
            data = files[match[1]]
            if span := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                data, status = data[: int(span[1]) + 1], 206
            elif self.command == "GET":
                self.server.downloads.append(match[1])
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(file), "oid": hashlib.sha1(file).hexdigest()}
                for name, file in files.items()
            ]
            data = json.dumps(listing).encode()
        else:
            data = json.dumps(
                {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        self.send_response(status)
        for header in {
            "Content-Length": len(data),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(data).hexdigest(),
        }.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in tiny["granitemoe"].safetensors.iterdir()}
        server.files |= {
            "m-Q4_K_M.gguf": tiny["granitemoe"].gguf.read_bytes(),
            "big/m.F16.gguf": tiny["qwen3moe"].gguf.read_bytes(),
        }
        server.downloads = []
        address = f"http://127.0.0.1:{server.server_port}"
        server.environment = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        server.machine = builds.HERE.with_env(**server.environment)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_hf_fetches_one_gguf_and_then_needs_no_hub(hub):
    for _ in range(2):
        numoe_json("run", "-hf", "owner/name", "-p", "a", "-n", 1, machine=hub.machine)
        assert hub.downloads == ["m-Q4_K_M.gguf"]
        hub.files = {}


@pytest.mark.parametrize(
    ("names", "asked", "chosen"),
    [
        ("m-BF16 m-Q8_0 m-Q4_K_M", "", "m-Q4_K_M"),
        ("m-BF16 m-Q8_0 m-Q2_K", "", "m-Q8_0"),
        ("m-Q8_0 mtp-m-Q4_K_M m-eagle3-Q4_K_M dflash-m-Q4_K_M m.dspark.Q4_K_M MTP/m-Q4_K_M", "", "m-Q8_0"),
        ("mmproj-BF16 imatrix m-imatrix m-Q5_0", "", "m-Q5_0"),
        ("m-MTP-Q8_0 mmproj-m-MTP-Q4_K_M mtp-m-Q4_K_M", "", "m-MTP-Q8_0"),
        ("m-Q8_0 m-imatrix-IQ4_XS", "IQ4_XS", "m-imatrix-IQ4_XS"),
        ("a-Q8_0 big/b-Q8_0", "big/b-Q8_0.gguf", "big/b-Q8_0"),
    ],
)
def test_hf_picks_the_model_among_its_companions(hub, names, asked, chosen):
    hub.files = {f"{name}.gguf": name.encode() for name in names.split()}
    locate = f"from numoe_orchestrator.config.hub import locate; locate('owner/name:{asked}')"
    subprocess.run([sys.executable, "-c", locate], env=os.environ | hub.environment, check=True)
    assert hub.downloads == [f"{chosen}.gguf"]


def test_a_fault_of_the_network_is_not_bad_input(hub):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        machine = hub.machine.with_env(HF_ENDPOINT=f"http://127.0.0.1:{nobody.getsockname()[1]}")
        result = numoe("run", "-hf", "owner/name", "-p", "a", machine=machine)
    assert (result.returncode, "cannot be fetched" in result.stderr) == (1, True)


def test_a_type_that_the_repository_lacks(hub):
    assert "no Q2_K GGUF file. It has F16, Q4_K_M" in refusal("plan", "-hf", "owner/name:Q2_K", machine=hub.machine)


def test_planning_fetches_only_headers(hub, tiny):
    for remote, local in (
        (("-m", "owner/name"), tiny["granitemoe"].safetensors),
        (("-hf", "owner/name:f16"), tiny["qwen3moe"].gguf),
    ):
        assert numoe_json("plan", *remote, machine=hub.machine)["workers"] == numoe_json("plan", "-m", local)["workers"]
    assert not [name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))]


def test_the_cached_snapshot_is_the_one_that_huggingface_hub_finds(hub):
    compare = (
        "from pathlib import Path\n"
        "from huggingface_hub import try_to_load_from_cache\n"
        "from numoe_orchestrator.config.hub import cached_snapshot, locate\n"
        "locate('owner/name', weights=False)\n"
        "assert cached_snapshot('owner/name') == Path(try_to_load_from_cache('owner/name', 'config.json')).parent\n"
    )
    subprocess.run([sys.executable, "-c", compare], env=os.environ | hub.environment, check=True)
