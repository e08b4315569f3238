"""The manual's commands run, its YAML parses and its links lead somewhere. A tiny model stands in for model.gguf."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.chart import chart
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.hardware_file import load_hardware
from tests.support import builds
from tests.support.builds import ROOT
from tests.support.processes import numoe, serving, start

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TOKENS = builds.HERE.with_env(NUMOE_ADMIN_TOKEN="admin")
BRIEFLY = {"run": "-n 4", "bench": "-p 8 -n 1 -r 1", "load": "-r 1 -n 2"}


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


def commands(*programs):
    lines = (line for text in blocks("sh") for line in text.replace("\\\n", "").splitlines())
    every = ([word for word in shlex.split(line, comments=True) if not word.startswith("NUMOE_")] for line in lines)
    return [words for words in every if words[0] in programs]


@pytest.fixture
def folder(granite, tmp_path):
    (tmp_path / "model.gguf").symlink_to(granite.gguf)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "new.yaml").write_text("model: model.gguf")
    return tmp_path


@pytest.fixture(scope="module")
def server(granite):
    with serving("-m", granite.gguf, "-n", 8, "--embeddings", machine=TOKENS) as server:
        yield server


@pytest.mark.parametrize("words", commands("numoe"), ids=" ".join)
def test_a_command(folder, server, words):
    """Ports become free ones on loopback, and lengths short ones."""
    _, command, *flags = (re.sub(r"^8001$", "0", re.sub(r"^0\.0\.0\.0:\d+", "127.0.0.1:0", word)) for word in words)
    flags = [*(str(folder) if flag == "/srv/models" else flag for flag in flags), *BRIEFLY.get(command, "").split()]
    if command == "serve":
        (folder / "deployment.yaml").write_text("model: model.gguf")
        with serving(*flags, cwd=folder) as own:
            assert own.http
    elif command == "worker":
        with start(command, "--json", *flags) as worker:
            line = worker.stdout.readline()
        assert "address" in line
    else:
        flags += ["--grpc", server.grpc] * (command in ("load", "apply", "status"))
        result = numoe(command, *flags, cwd=folder, machine=TOKENS)
        assert result.returncode == 0, result.stderr


def test_the_other_commands(server):
    assert {tuple(words) for words in commands("pip")} == {("pip", "install", ".")}  # test_packaging.py installs it.
    for words in commands("make"):
        assert re.search(rf"(?m)^{words[1]}:", (ROOT / "Makefile").read_text())
    for _, *words in commands("grpcurl"):
        command = [builds.tool("grpcurl"), *(server.grpc if word == "127.0.0.1:50051" else word for word in words)]
        assert "finish_reason" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[1])
def test_python(server, code):
    code = code.replace("127.0.0.1:50051", server.grpc).replace("127.0.0.1:8080", server.http)
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, env=os.environ | {"NO_PROXY": "*"})


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[0])
def test_yaml(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    assert (load_hardware if text.startswith("nodes") else load_deployment)(tmp_path / "file.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)


def test_the_chart_has_the_current_figures():
    assert (ROOT / "docs/speed.svg").read_text() == chart(), "run `python -m benchmarks.chart > docs/speed.svg`"
