"""What is particular to the CUDA backend. test_gpu.py runs its kernels and models."""

import logging
import subprocess

import pytest
import torch

from numoe.errors import InputError
from numoe_worker.backends.gpu.cuda import toolchain
from numoe_worker.backends.gpu.cuda.device import whole_pages
from numoe_worker.backends.gpu.cuda.graphs import MAX_GRAPH_ROWS, Graphs
from numoe_worker.backends.gpu.step_table import Shape
from tests.native.test_kernels import run_cases
from tests.support import builds
from tests.support.processes import numoe, numoe_json, refusal

ONE_TOKEN = Shape(rows=1, outputs=1, partitions=1, context=256, is_generation=True)


@pytest.mark.slow
def test_every_kernel_compiles_for_real_cards():
    run_cases("", builds.HERE.with_env(TRITON_INTERPRET="0"), "worker/backends/gpu/cuda_compile_cases.py")


@pytest.fixture
def machine(tmp_path):
    """Makes machines whose driver can only list cards, and whose torch can only say what it was built for."""

    def make(cards="120:31", driver=13000, built="13.0", **env):
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").write_text("raise SystemExit('torch takes too long to import')")
        (tmp_path / "torch/version.py").write_text(f"__version__, cuda = '2.13.0', {built!r}")
        paths = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
        return builds.HERE.with_env(FAKE_CARDS=cards, FAKE_CUDA=str(driver), **paths, **env)

    source = builds.TESTS / "native/fake_cuda.c"
    flags = ("-Wall", "-Wextra", "-Werror", "-shared", "-fPIC")
    subprocess.run(["cc", *flags, source, "-o", tmp_path / "libcuda.so.1"], check=True)
    return make


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"built": None}, "built without CUDA"),
        ({"driver": 12040}, "runs CUDA 12.4, and torch needs 13"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ({"cards": ""}, "does not start: no card"),
        ({"cards": "75:8"}, "compute capability is 7.5"),
        ({"cards": "89:0"}, "Card 0 cannot be used: no memory"),
        ({"built": "12.6"}, "torch for CUDA 12.8"),
        ({"PATH": "/nowhere"}, "C compiler"),
    ],
    ids=str,
)
def test_why_there_is_no_card(granite, machine, state, cause):
    assert cause in refusal("run", "-m", granite.gguf, "-p", "a", "--gpu", "cuda", machine=machine(**state))


def test_several_cards_are_budgeted_by_what_is_free(granite, machine):
    several = machine("120:31,75:8,89:5,90:70", CUDA_VISIBLE_DEVICES="0,1,2")
    gpus = numoe_json("doctor", "--gpu", "cuda", machine=several)["gpus"]
    found = [(gpu["device"], gpu["name"], gpu["memory"]) for gpu in gpus]
    assert found == [(0, "Card 0", 31 << 30), (2, "Card 2", 5 << 30)]
    result = numoe("plan", "-m", granite.gguf, "--gpu", "cuda", machine=several)
    assert all(words in result.stderr for words in ("gpu0 is Card 0", "gpu1 is Card 2", "Card 1 cannot be used"))


class CountingStep:
    """A step whose plain launch adds 1 to a total. Its graph adds `graph_adds`, or with None cannot be captured."""

    def __init__(self, graph_adds):
        self.total = torch.zeros(1)
        self.ways = []  # How the step has been run.
        self.run = Graphs(self._capture).around(
            self._launch, lambda shape: ((shape.rows,),), lambda shape: [self.total]
        )
        self._graph_adds = graph_adds

    def _launch(self, shape):
        self.ways.append("plain")
        self.total.add_(1)

    def _capture(self, work):
        if self._graph_adds is None:
            raise RuntimeError("capture is\nnot permitted")
        return self._replay

    def _replay(self):
        self.ways.append("graph")
        self.total.add_(self._graph_adds)


def test_a_graph_that_agrees_is_replayed_for_tokens_and_drafts():
    step = CountingStep(graph_adds=1)
    step.run(ONE_TOKEN)
    step.run(ONE_TOKEN._replace(context=512))
    assert step.ways == ["plain", "graph", "graph"]
    drafts = ONE_TOKEN._replace(rows=4, outputs=4, is_generation=False)
    step.run(drafts)
    step.run(drafts)
    assert step.ways[3:] == ["plain", "graph"]
    for _ in range(2):
        step.run(drafts._replace(outputs=1))
        step.run(drafts._replace(rows=MAX_GRAPH_ROWS + 1, outputs=MAX_GRAPH_ROWS + 1))
    assert step.ways[5:] == 4 * ["plain"]
    assert step.total.item() == 8


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (PermissionError(13, "Permission denied", "/.triton"), "TRITON_CACHE_DIR"),
        (ImportError("launcher.so: failed to map segment from shared object"), "TRITON_CACHE_DIR"),
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), "Update the driver"),
        (AssertionError("libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
        (ValueError("something\nelse"), "something else. Try --gpu webgpu"),
    ],
    ids=str,
)
def test_a_first_kernel_that_fails_gets_a_cure(error, cure):
    assert cure in toolchain.explain(error)


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(InputError, match="python3-dev"):
        toolchain.check_c_tools()


@pytest.mark.parametrize(("graph_adds", "reason"), [(2, "differed"), (None, "is not permitted")])
def test_without_a_faithful_graph_it_goes_on_and_says_so(caplog, graph_adds, reason):
    step = CountingStep(graph_adds)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            step.run(ONE_TOKEN)
    assert step.total.item() == 3
    assert step.ways[-3:] == ["plain", "plain", "plain"]
    assert len(caplog.messages) == 1
    assert reason in caplog.messages[0]


def test_no_page_is_pinned_twice():
    spans = [range(9000, 9001), range(100, 5000), range(4500, 4600), range(20480, 24576)]
    assert whole_pages(spans) == [range(8192), range(8192, 12288), range(20480, 24576)]
