"""Command lines and variables that were written for llama.cpp."""

import csv
import json
import logging
import os
import pty
import time

import pytest

from numoe.errors import InputError
from numoe_orchestrator.cli.flags import parse, parser_for
from numoe_orchestrator.cli.llama_manual import tables
from numoe_orchestrator.cli.llama_options import OPTIONS
from numoe_orchestrator.config.text_files import read_prompt_text
from tests.support import builds
from tests.support.processes import ANY_PORTS, numoe, numoe_json, refusal, serving, start
from tests.support.scripted import call, said_everywhere, write_scripted


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m.gguf", ["<think>", "Hm", "</think>", "Good", " day"])


def test_every_option_that_works_is_a_flag_of_some_command():
    parsers = [parser_for(command) for command in ("serve", "run", "bench")]
    for option in OPTIONS:
        names = option.becomes.split()[:1] if option.becomes else option.flags
        assert option.outcome != "works" or any(parser.knows(name) for parser in parsers for name in names), option


def test_every_other_option_is_named_in_the_notice_or_refused_with_advice(caplog):
    caplog.set_level(logging.INFO, "numoe_orchestrator")
    for option in OPTIONS:
        for flag in option.flags if option.outcome != "works" else ():
            caplog.clear()
            words = [option.command or "run", flag, *(option.when[:1] or ["7"] * len(option.values))]
            if option.outcome == "idle":
                parse(words)
                assert f"{flag}" in caplog.text
            else:
                with pytest.raises(InputError, match=f"{flag}.* is not supported. {option.note[:10]}"):
                    parse(words)


def test_the_manual_has_the_table():
    assert tables() in (builds.ROOT / "docs/from-llama-cpp.md").read_text(), "see llama_manual.py"


def test_all_problems_come_at_once_and_only_near_misses_are_suggested():
    with pytest.raises(InputError) as refused:
        parse(["serve", "--tempp", "1", "--frobnicate", "2", "-t", "many", "--audio", "a.wav", "--mlock", "-c"])
    lines = [line.strip() for line in str(refused.value).splitlines()]
    assert lines[0] == "--tempp is not a flag of this command (did you mean --temp?)."
    assert lines[1] == "--frobnicate is not a flag of this command."
    assert [word in " ".join(lines[2:]) for word in ("--audio is not", "'many'", "-c/--ctx-size")] == [True] * 3


def test_variables_count_where_no_flag_is_typed(monkeypatch):
    variables = {
        "CTX_SIZE": "99",
        "THREADS": "3",
        "REPACK": "false",
        "ENDPOINT_METRICS": "1",
        "CPU_MOE": "0",
        "PORT": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    args = parse(["serve", "--threads", "2"])
    assert (args.ctx_size, args.threads, args.repack, args.metrics, args.cpu_moe) == (99, 2, False, True, False)
    assert (args.port, parse(["run"]).ctx_size, parse(["bench"]).ctx_size) == (None, 99, None)
    for name, value in (("MMPROJ_URL", "a.gguf"), ("JINJA", "0"), ("NO_HOST", "maybe"), ("TOP_K", "x")):
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
        with pytest.raises(InputError, match=f"LLAMA_ARG_{name}"):
            parse(["serve"])


def test_a_pasted_line_has_one_notice_and_its_options_become_the_defaults(model):
    line = "--mlock -fmoe -mla 3 --cache-reuse 256 -dev none --reasoning-format none -r ay --no-slots --spec-type none"
    with serving("-m", model, *line.split(), "-c", 9000) as server:
        assert said_everywhere(server) == ("<think>Hm</think>Good d", [])
        assert said_everywhere(server, reasoning_format="deepseek") == ("Good d", [])
        assert call(server.http, "/slots").status == 501
    assert "--mlock, -fmoe, -mla, --cache-reuse change nothing here." in server.log
    assert "trained for 8192 tokens" in server.log
    assert numoe_json("plan", "-m", model, *line.split(), "--port", 1, "--temp", 0, "-a", "name")["workers"]


def test_a_grammar_a_budget_and_a_bias_as_flags(model, tmp_path):
    (tmp_path / "g.gbnf").write_text('# A comment\nroot ::= "yes"\n', encoding="utf-8-sig", newline="\r\n")
    run = ("run", "-m", model, "-p", "Hi", "--temp", 0, "-n", 9)
    assert numoe_json(*run, "--grammar-file", tmp_path / "g.gbnf", "-no-cnv")["text"] == "yes"
    assert numoe_json(*run, "-l", "65+inf", "-no-cnv")["text"] == "A" * 9
    budget = ("--reasoning-budget", 0, "--reasoning-budget-message", "Go")
    thinker = ("--chat-template", "{{ messages[0].content }}<think>")
    assert numoe_json(*run, *budget, *thinker, "-n", 10)["reasoning"] == "Go"
    assert "grammar" in refusal("serve", *ANY_PORTS, "-m", model, "--grammar", "root ::= (")


def test_keys_come_from_a_file_or_from_llama_servers_variable(model, tmp_path):
    (tmp_path / "keys").write_text("# Ada\n one \n\ntwo\n", encoding="utf-8-sig", newline="\r\n")
    machine = builds.HERE.with_env(LLAMA_API_KEY="one,two")
    for flags, options in ((("--api-key-file", tmp_path / "keys"), {}), ((), {"machine": machine})):
        with serving("-m", model, *flags, **options) as server:
            statuses = [
                call(server.http, "/props", authorization=f"Bearer {key}").status for key in ("one", "two", "# Ada")
            ]
            assert statuses == [200, 200, 401]
            assert numoe_json("status", "--grpc", server.grpc, "--api-key", "two")["state"] == "serving"
    (tmp_path / "keys").write_text("# Nobody\n")
    assert "holds no key" in refusal("serve", "-m", model, "--api-key-file", tmp_path / "keys")
    assert "LLAMA_API_KEY" in refusal("serve", "-m", model, machine=builds.HERE.with_env(LLAMA_API_KEY=""))


def test_f_says_that_it_is_no_prompt(model, tmp_path):
    (tmp_path / "prompt.txt").write_text("Once upon a time\n")
    assert "--prompt-file" in refusal("run", "-m", model, "-f", tmp_path / "prompt.txt")
    assert numoe_json("run", "-m", model, "--prompt-file", tmp_path / "prompt.txt", "--temp", 0)["text"] == "Good day"
    (tmp_path / "prompt.txt").write_text("\n")
    assert "prompt.txt is empty" in refusal("run", "-m", model, "--prompt-file", tmp_path / "prompt.txt")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_prompts_line_ends_become_line_feeds(tmp_path, line_end):
    (tmp_path / "prompt.txt").write_bytes(b"one\n\ntwo\n".replace(b"\n", line_end))
    assert read_prompt_text(tmp_path / "prompt.txt", 100) == "one\n\ntwo"


def test_bench_takes_llama_benchs_lists_and_prints_its_formats(model):
    flags = ("bench", "-m", model, "-r", 2, "-mmp", 0, "-fa", "0,1")
    records = json.loads(numoe(*flags, "-p", "4-8*2", "-n", 2, "-pg", "3,5", "--no-host", "0,1", "-o", "json").stdout)
    tests = [(4, 0), (8, 0), (0, 2), (3, 5)]
    assert [(r["no_host"], r["n_prompt"], r["n_gen"]) for r in records] == [
        (h, *t) for h in (False, True) for t in tests
    ]
    assert records[3]["samples_ts"][0] == pytest.approx(8e9 / records[3]["samples_ns"][0], rel=1e-3)

    header, _, *rows = numoe(*flags, "-p", 4, "-n", 0, "-ub", 2, "-ub", 4, "-d", 3).stdout.splitlines()
    assert header.replace(" ", "") == "|model|size|params|backend|threads|n_ubatch|test|t/s|"
    assert [row.replace(" ", "").split("|")[6:8] for row in rows] == [["2", "pp4@d3"], ["4", "pp4@d3"]]
    (record,) = csv.DictReader(numoe(*flags, "-p", 0, "-n", 3, "-o", "csv").stdout.splitlines())
    assert (record["n_gen"], float(record["avg_ts"]) > 0) == ("3", True)


def test_a_pasted_text_is_one_turn(model):
    pytest.importorskip("readline")
    terminal, device = pty.openpty()
    with start(
        "run", "-m", model, "--temp", 0, stdin=device, stdout=device, machine=builds.HERE.with_env(TERM="xterm")
    ):
        os.close(device)
        shown = b""
        for typed in (b"\x1b[200~one\rtwo\rthree\x1b[201~\r", b"/exit\r"):
            prompts = shown.count(b"> ")
            while shown.count(b"> ") == prompts:
                shown += os.read(terminal, 4096)
            time.sleep(0.1)
            os.write(terminal, typed)
        while b"Speed" not in shown:
            shown += os.read(terminal, 4096)
    os.close(terminal)
    assert shown.count(b"tokens, ") == 1


@pytest.mark.parametrize("flag", ["--grammar-file", "--json-schema-file"])
def test_an_empty_file_is_no_constraint(granite, tmp_path, flag):
    (file := tmp_path / "empty").write_text("\n")
    assert "empty is empty" in refusal("run", "-m", granite.gguf, "-p", "a", flag, file)
