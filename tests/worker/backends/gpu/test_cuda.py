"""What is particular to the CUDA backend. test_gpu.py runs its kernels and models."""

import logging
import subprocess

import pytest
import torch

from numoe_worker.backends.gpu.cuda.device import whole_pages
from numoe_worker.backends.gpu.cuda.graphs import MOST_ROWS, Graphs
from numoe_worker.backends.gpu.step_table import Shape
from tests.native.test_kernels import run_cases
from tests.support import builds
from tests.support.processes import numoe, numoe_json, refusal

TOKEN = Shape(1, 1, 1, 256, True)


def test_every_kernel_compiles_for_real_cards():
    run_cases("", builds.HERE.with_env(TRITON_INTERPRET="0"), "worker/backends/gpu/cuda_compile_cases.py")


@pytest.fixture
def machine(tmp_path):
    """Has a driver that lists cards, and a torch that says what it was built for. Neither can do more."""

    def make(cards="120:31", driver=13000, built="13.0", **env):
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").write_text("raise SystemExit('torch takes too long to import')")
        (tmp_path / "torch/version.py").write_text(f"__version__, cuda = '2.13.0', {built!r}")
        paths = dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), str(tmp_path))
        return builds.HERE.with_env(FAKE_CARDS=cards, FAKE_CUDA=str(driver), **paths, **env)

    source, flags = builds.TESTS / "native/fake_cuda.c", ("-Wall", "-Wextra", "-Werror", "-shared", "-fPIC")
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
    assert [(g["device"], g["name"], g["memory"]) for g in gpus] == [(0, "Card 0", 31 << 30), (2, "Card 2", 5 << 30)]
    result = numoe("plan", "-m", granite.gguf, "--gpu", "cuda", machine=several)
    assert all(words in result.stderr for words in ("gpu0 is Card 0", "gpu1 is Card 2", "Card 1 cannot be used"))


def counting(capture):
    """A step that adds 1, and what ran it."""

    def launch(shape):
        ran.append("plain")
        total.add_(1)

    def replay(amount):
        return lambda: (ran.append("graph"), total.add_(amount))

    total, ran = torch.zeros(1), []
    return Graphs(lambda work: capture(replay)).around(launch, lambda shape: [total]), total, ran


def test_a_graph_that_agrees_is_replayed_for_generation_only():
    run, total, ran = counting(lambda replay: replay(1))
    for shape in (
        TOKEN,
        TOKEN._replace(context=512),
        TOKEN._replace(is_generation=False),
        TOKEN._replace(rows=MOST_ROWS + 1),
    ):
        run(shape)
    assert (total.item(), ran) == (4, ["plain", "graph", "graph", "plain", "plain"])


def refuse(replay):
    raise RuntimeError("capture is\nnot permitted")


@pytest.mark.parametrize(("capture", "reason"), [(lambda replay: replay(2), "differed"), (refuse, "is not permitted")])
def test_without_a_faithful_graph_it_goes_on_and_says_so(caplog, capture, reason):
    run, total, ran = counting(capture)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            run(TOKEN)
    assert (total.item(), ran[-3:]) == (3, ["plain"] * 3)
    assert [reason in message for message in caplog.messages] == [True]


def test_no_page_is_pinned_twice():
    spans = [range(9000, 9001), range(100, 5000), range(4500, 4600), range(20480, 24576)]
    assert whole_pages(spans) == [range(8192), range(8192, 12288), range(20480, 24576)]
