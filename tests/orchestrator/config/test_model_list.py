"""How a deployment's list of models, or a folder of them, becomes names and deployments."""

import os

import pytest

from numoe.errors import InputError
from numoe_orchestrator.cli.flags import parse
from numoe_orchestrator.cli.offers import offers_from
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.serve_settings import served_deployment
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text
from numoe_orchestrator.config.model_list import listed_deployments

FILE = """
model: {context: 1024}
placement: {threads: 3, split: layers}
models:
  - a.gguf
  - {name: Small, source: b.gguf, context: 64, placement: {split: width}, draft: {model: a.gguf}}
"""


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def offers(*words):
    args = parse(["serve", *map(str, words)])
    return {offer.name: offer.deployment for offer in offers_from(args, served_deployment(args))}


@pytest.fixture
def file(tmp_path):
    touch(tmp_path, "a.gguf", "b.gguf")
    (tmp_path / "d.yaml").write_text(FILE)
    return tmp_path / "d.yaml"


def test_a_folder_gives_each_model_once_and_leaves_out_what_only_goes_with_one(tmp_path):
    touch(tmp_path, "One.GGUF", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf", "X-MTP-Q8_0.gguf", "notes.txt")
    touch(tmp_path, "mmproj-one.gguf", "mtp-one.gguf", "._One.GGUF", ".cache/old.gguf", os.fsdecode(b"caf\xe9.gguf"))
    touch(tmp_path, "own/m-Q4_0.gguf", "own/mmproj-F16.gguf", "two/p.gguf", "two/q.gguf", "hf/config.json", "none/a")
    found = {
        name: os.path.relpath(each.model.source, tmp_path) for name, each in offers("--models-dir", tmp_path).items()
    }
    assert found == {
        "One": "One.GGUF",
        "X-MTP-Q8_0": "X-MTP-Q8_0.gguf",
        "big": "big-00001-of-00002.gguf",
        "caf\ufffd": os.fsdecode(b"caf\xe9.gguf"),
        "hf": "hf",
        "own": "own/m-Q4_0.gguf",
        "p": "two/p.gguf",
        "q": "two/q.gguf",
    }


def test_a_model_has_the_shared_settings_unless_it_has_its_own_and_a_flag_wins(file):
    plain, small = offers("-f", file).values()
    assert (plain.model.context, plain.placement.split, plain.draft) == (1024, "layers", None)
    assert (small.model.context, small.placement.split, small.placement.threads) == (64, "width", 3)
    assert small.draft.model.source == plain.model.source == str(file.with_name("a.gguf"))
    assert [each.model.context for each in offers("-f", file, "-c", 32).values()] == [32, 32]


def test_serve_reads_its_file_only_once(file):
    args = parse(["serve", "-f", str(file)])
    deployment = served_deployment(args)
    file.unlink()
    assert [offer.name for offer in offers_from(args, deployment)] == ["a", "Small"]


def test_a_list_can_be_written_and_read_again(file, tmp_path):
    (tmp_path / "again.yaml").write_text(deployment_text(load_deployment(file)))
    again = listed_deployments(load_deployment(tmp_path / "again.yaml"))
    assert again == listed_deployments(load_deployment(file))


def test_m_names_the_default_model_or_the_only_one_of_another_command(file, tmp_path):
    assert list(offers("-f", file, "-m", "small")) == ["Small", "a"]
    assert list(offers("--models-dir", tmp_path, "-m", tmp_path / "b.gguf")) == ["b", "a"]
    assert deployment_from(parse(["run", "-f", str(file), "-m", "small"])).model.context == 64
    with pytest.raises(InputError, match=r"The models are: a, Small\. Give its name with -m"):
        deployment_from(parse(["run", "-f", str(file)]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: [a.gguf, {name: A, source: b.gguf}]", "Two models are named 'A'"),
        ("models: [{name: a}]", "give a source"),
        ("models: [{source: a.gguf, folder: .}]", "or else a folder"),
        ("models: [{source: a.gguf, contxt: 5}]", "Did you mean 'context'"),
        ("models: missing", "Cannot list the models in .*missing"),
        ("models: empty", "has no GGUF file"),
        ("models: []", "model needs a value"),
        (f"models: [{'a.gguf, ' * 257}]", "at most 256"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_list_is_refused(file, text, cause):
    file.with_name("empty").mkdir()
    file.write_text(text)
    with pytest.raises(InputError, match=cause):
        offers("-f", file)


def test_a_flag_for_one_model_needs_that_model(file):
    with pytest.raises(InputError, match="--lora is for one model"):
        offers("-f", file, "--lora", file)
