import json
import os
import subprocess
import sys
import zipfile

from tests.support.builds import ROOT


def test_the_wheel_runs_outside_the_checkout(granite, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packages == {"numoe", "numoe_native", "numoe_orchestrator", "numoe_worker"}

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", wheel], check=True)
    (tmp_path / "numoe_worker.py").write_text("raise SystemExit('the working directory was imported from')")
    command = [
        tmp_path / "env/bin/numoe",
        "run",
        "-m",
        granite.safetensors,
        "-p",
        "a",
        "-n",
        "3",
        "--ignore-eos",
        "--json",
    ]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"CC": "false"})
    assert len(json.loads(output)["token_ids"]) == 3


def test_the_stubs_are_those_of_the_protos(tmp_path):
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("proto/numoe/v1/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *protos], cwd=ROOT, check=True)
    stubs = list(tmp_path.glob("numoe/v1/*.py"))
    assert len(stubs) == 2 * len(protos)
    for stub in stubs:
        assert stub.read_text() == (ROOT / stub.relative_to(tmp_path)).read_text(), "run `make proto`"
