import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.builds import ROOT

PACKAGES = {"numoe", "numoe_native", "numoe_orchestrator", "numoe_worker"}


# This stands in for cc. It preprocesses and links, but refuses to compile.
LINKING_CC = """#!/bin/sh
case " $* " in *" -c "*) echo "The checkout's objects should have served. Run make kernels." >&2; exit 1;; esac
exec {cc} "$@"
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel must take the checkout's objects, since compiling them again would cost CI minutes."""
    folder = tmp_path_factory.mktemp("wheel")
    (folder / "cc").write_text(LINKING_CC.format(cc=shutil.which("cc")))
    (folder / "cc").chmod(0o755)
    # The Makefile's request for fewer kernels must not reach a wheel.
    env = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "NUMOE_BUILD_THIS_CPU": "1"}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_runs_outside_the_checkout(wheel, granite, tmp_path):
    """The new environment gets only what the wheel asks for, so a dependency that is not declared fails here."""
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == PACKAGES
    assert {"index.html", "main.js", "page.css"} < {name.rpartition("server/page/")[2] for name in names}

    programs = tmp_path / "env" / "bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", wheel], env=env, check=True)

    env["CC"] = "false"
    code = "import numoe_native; print(len(numoe_native.left_out_isas()))"
    assert subprocess.check_output([programs / "python", "-c", code], cwd=tmp_path, env=env) == b"0\n"

    (tmp_path / "numoe_worker.py").write_text("raise SystemExit('the working directory was imported from')")
    command = [programs / "numoe", "run", "-m", granite.safetensors, "-p", "a", "-n", "3", "--ignore-eos", "--json"]
    output = subprocess.check_output(command, cwd=tmp_path, env=env)
    assert len(json.loads(output)["token_ids"]) == 3


def test_the_stubs_are_those_of_the_protos(tmp_path):
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("proto/numoe/v1/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *protos], cwd=ROOT, check=True)
    stubs = list(tmp_path.glob("numoe/v1/*.py"))
    assert len(stubs) == 2 * len(protos)
    for stub in stubs:
        assert stub.read_text() == (ROOT / stub.relative_to(tmp_path)).read_text(), "run `make proto`"
