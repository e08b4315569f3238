"""The command line, as a user types it."""

import math
import socket

import numpy as np
import pytest

import numoe_native
from tests.support import builds
from tests.support.processes import ANY_PORTS, numoe, numoe_json, refusal, serving
from tests.support.tiny_models import logprobs_of, scores_of
from tests.support.tiny_tokenizer import make_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog.\nEach token chooses several experts, 你好.\n" * 6


def test_run_streams_the_reference_continuation(granite):
    reply = numoe_json("run", "-m", granite.gguf, "-p", "the fox", "-n", 3, "--temp", 0, "-no-cnv", "--isa", "portable")
    tokens = make_tokenizer().encode("the fox")
    assert (
        reply["token_ids"] == logprobs_of(granite.reference, tokens + reply["token_ids"]).argmax(axis=1)[-4:-1].tolist()
    )
    assert reply.keys() == {"text", "reasoning", "token_ids", "pp", "tg", "load_s"}
    assert min(reply["pp"], reply["tg"], reply["load_s"]) > 0


def test_run_ends_with_speeds_and_memory(granite):
    output = numoe("run", "-m", granite.safetensors, "-p", "hi", "-n", 4, "--cpu-workers", 2).stdout
    for word in ("load", "prompt", "generation", "tokens/s", "cpu0", "cpu1", "packed", "context", "compute"):
        assert word in output


def test_chat_remembers_turns_and_survives_a_long_one(granite):
    result = numoe("run", "-m", granite.gguf, "-n", 2, "-c", 200, input=f"one\n\n{'x ' * 300}\ntwo\n")
    prompt_tokens = int(next(line for line in result.stdout.splitlines() if line.startswith("prompt")).split()[1])
    one_turn = make_tokenizer().apply_chat_template(
        [{"role": "user", "content": "two"}], add_generation_prompt=True, return_dict=False
    )
    assert result.returncode == 0
    assert "available context size of 200" in result.stderr
    assert prompt_tokens > 1.5 * len(one_turn)


@pytest.mark.parametrize(
    ("typed", "context", "kept"),
    [
        ("one\n/CLEAR\ntwo\\\n  lines\n/regen\n/exit\nunread\n", 200, "two\n  lines"),
        ("x " * 20 + "\ntwo\n", 64, "two"),
    ],
    ids=["commands", "a full context"],
)
def test_chat_forgets_when_told_to_and_when_it_must(granite, typed, context, kept):
    result = numoe("run", "-m", granite.gguf, "-n", 2, "-c", context, input=typed)
    prompt_tokens = int(next(line for line in result.stdout.splitlines() if line.startswith("prompt")).split()[1])
    turn = [{"role": "user", "content": kept}]
    assert prompt_tokens == len(
        make_tokenizer().apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    )
    assert "exceeds" not in result.stderr


def test_a_llama_cpp_line_works_as_typed(granite):
    line = "--threads 64 -b 1024 --ctx_size=1024 -n 4 --numa numactl -no-cnv --n-gpu-layers 10 --no-host --jinja -fa on"
    result = numoe("run", "--model", granite.gguf, "-p", "- a list", *line.split(), "--top_p", 0.9, "-s", -1)
    assert result.returncode == 0, result.stderr
    for notice in ("no GPU", "not 64", "--jinja, -fa change nothing"):
        assert notice in result.stderr


def test_flags_override_the_deployment_file_and_the_model_is_found_beside_it(granite):
    file = granite.gguf.with_name("deployment.yaml")
    file.write_text(f"model: {{source: {granite.gguf.name}, context: 64}}\nworkers: [{{name: no}}, {{name: 1:30}}]\n")
    with serving("-f", file, "-c", 96) as server:
        status = server.client.status()
    assert (status.context, [worker.name for worker in status.workers]) == (96, ["no", "1:30"])


@pytest.mark.parametrize("words", ["run -p a -n 1", "plan", "bench -p 4 -n 0 -r 1 -ub 2,4"])
def test_the_deployment_file_may_be_a_pipe(granite, words):
    assert numoe_json(*words.split(), "-f", "/dev/stdin", input=f"model: {granite.gguf}\n")


def test_bench(granite):
    result = numoe_json(
        "bench", "-m", granite.gguf, "-p", 40, "-n", 70, "-d", 50, "-r", 2, "--parallel", 3, "--profile"
    )
    assert min(result["pp"], result["tg"], result["load_s"]) > 0
    (experts,) = (entry for entry in result["profile"]["tg"] if entry["operation"] == "experts")
    assert experts["gop_s"] * experts["ms"] * 1e6 == pytest.approx(2 * 70 * 3 * 3 * (3 * 3 * 128 * 96))
    assert sum(entry["share"] for entry in result["profile"]["pp"]) == pytest.approx(1)
    assert "pp8" in numoe("bench", "-m", granite.gguf, "-p", 8, "-n", 0).stdout


def test_perplexity_scores_the_second_half_of_each_chunk(granite, tmp_path):
    tokens = make_tokenizer().encode(TEXT.removesuffix("\n"))
    chunks = [tokens[start : start + 32] for start in range(0, len(tokens) - 31, 32)]
    expected = math.exp(-np.mean([scores_of(granite.reference, chunk)[16:] for chunk in chunks]))
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    result = numoe_json("perplexity", "-m", granite.gguf, "--text", tmp_path / "text", "-c", 32, "--isa", "portable")
    assert (result["perplexity"], result["tokens"]) == (pytest.approx(expected, rel=0.01), 15 * len(chunks))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokenize_needs_no_weights(granite, tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding=encoding)
    (tmp_path / "m.gguf").write_bytes(granite.gguf.read_bytes()[:20_000])
    assert numoe_json("tokenize", "-m", tmp_path / "m.gguf", "--text", tmp_path / "text") == {
        "token_ids": make_tokenizer().encode(TEXT)
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run -p a", "-m MODEL"),
        ("run -m nowhere/model.gguf -p a", "does not exist"),
        ("run -m MODEL -p a --tempp 1", "did you mean --temp?"),
        ("run -m MODEL -p a -tqd 3", "-tqd is not a flag"),
        ("plan -m MODEL -ts 3;1", "not a list of proportions"),
        ("plan -m MODEL -ot exps", "not REGEX=TARGET"),
        ("plan -m MODEL -ot (exps=CPU", "not a regular expression"),
        ("plan -m MODEL -ngld 3", "Name one with -md"),
        ("plan -m MODEL -ctk q9", "not a type of KV cache"),
        ("run -m MODEL -p a -t many", "'many' is not a whole number"),
        ("run -m MODEL -p a --temp -1", "temperature is -1"),
        ("run -m MODEL -p a -ub 99999", "at most 16384"),
        ("run -m MODEL -p a-prompt-longer-than-the-context -c 4", "available context size of 4"),
        ("run -m nowhere/model.gguf -p a -sysf nowhere.txt", "Cannot read nowhere.txt"),
        ("run -f nowhere.yaml -p a", "Cannot read nowhere.yaml"),
        ("serve -m MODEL --grpc 50051x", "HOST:PORT"),
        ("bench -m MODEL --sweep no_host=maybe", "'maybe' is not one of"),
        ("bench -m MODEL --sweep colour=red", "The keys are gpu_layers"),
        ("bench -m MODEL -c 64", "needs -c 512"),
        ("tokenize -m MODEL --text MODEL", "not UTF-8"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_exits_2_with_its_cause(granite, words, cause):
    assert cause in refusal(*(granite.gguf if word == "MODEL" else word for word in words.split()))


def test_an_instruction_set_that_the_cpu_lacks_is_refused(granite):
    isa = next(isa for isa in numoe_native.ISAS if numoe_native.obstacle(isa))
    assert numoe_native.obstacle(isa) in refusal(
        "run", "-m", granite.gguf, "-p", "a", machine=builds.HERE.with_env(NUMOE_ISA=isa)
    )
    assert "NUMOE_ISA" in refusal("doctor", machine=builds.HERE.with_env(NUMOE_ISA="mmx"))


@pytest.mark.parametrize(("name", "value"), [("NUMOE_TOKEN", "secret\r"), ("NUMOE_WORKER_WRAPPER", "no-such-program")])
def test_a_bad_environment_variable_is_named(granite, name, value):
    assert name in refusal("serve", "-m", granite.gguf, *ANY_PORTS, machine=builds.HERE.with_env(**{name: value}))


def test_a_damaged_model_exits_2(granite, tmp_path):
    (tmp_path / "m.gguf").write_bytes(granite.gguf.read_bytes()[:-1000])
    assert "truncated" in refusal("run", "-m", tmp_path / "m.gguf", "-p", "a")


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_a_taken_port_is_refused_even_if_its_owner_would_share(granite, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        message = refusal("serve", "-m", granite.gguf, *ANY_PORTS, flag, address)
    assert f"{address}: Address already in use" in message
    assert flag in message


def test_status_without_a_service():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = numoe("status", "--grpc", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.returncode == 1
    assert "No numoe service answers" in result.stderr
