"""What an operator does: describe a service in one file, see what is live, change it, and hand out keys."""

import http.client
import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest.mock import patch

import jsonschema
import pytest
import yaml

from numoe import BusyError, Client, InputError
from numoe_orchestrator.cli.flags import parse, parser_for
from numoe_orchestrator.cli.serve_settings import served_deployment
from numoe_orchestrator.config import serve_keys
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text, schema_text
from tests.support.faults import ADMIN, EXACTLY, SEEDED, holders_of, kill_worker
from tests.support.processes import http_get, numoe, numoe_json, serving, wait_until

FILE = """
model: m
serve:
  alias: team
  max-queue: 7
  temp: 0.25
  slots: no
  llama_metrics: true
  reverse_prompt: [END, 'a\\nb']
  logit_bias: 5-1
  chat_template_file: mine.jinja
  draft_max: 3
"""


def settings_of(tmp_path, text, *words):
    (file := tmp_path / "d.yaml").write_text(text)
    args = parse(["serve", "-f", str(file), *words])
    return args, served_deployment(args)


def test_keys_of_the_file_work_as_their_flags_and_a_flag_wins(tmp_path):
    args, _ = settings_of(tmp_path, FILE)
    assert (args.alias, args.max_queue, args.temperature, args.slots, args.metrics) == ("team", 7, 0.25, False, True)
    assert (args.reverse_prompt, args.logit_bias, args.draft_max) == (["END", "a\nb"], [(5, -1)], 3)
    assert args.chat_template_file == tmp_path / "mine.jinja"

    args, deployment = settings_of(tmp_path, FILE, "--temp", "1", "--slots", "-r", "x", "--chat-template", "{{1}}")
    assert (args.temperature, args.slots, args.reverse_prompt, args.chat_template_file) == (1, True, ["x"], None)
    written = deployment_text(deployment)
    jsonschema.validate(yaml.safe_load(written), json.loads(schema_text()))
    again, _ = settings_of(tmp_path, written)
    assert all(getattr(again, each.dest) == getattr(args, each.dest) for each in serve_keys.ACTIONS.values())


def test_every_flag_of_serve_reaches_the_file(tmp_path):
    """A flag that leaves the written file as it was has no key."""
    values = {"HOST:PORT": "h:1", "SIZE": "1GiB", "REGEX=TARGET": "a=CPU", "KEY=TYPE:VALUE": "a=int:1", "TYPE": "q8_0"}
    values |= {"TOKEN+BIAS": "1+1", "LETTERS": "k", "SIZE|auto|0": "1GiB", "ORIGIN": "https://a.example"}
    keyless = set()
    base = "{model: m, draft: {model: d}, placement: {repack: false}}"
    for action in parser_for("serve").actions[1:]:
        words = [serve_keys.long_flag_of(action)]
        if action.nargs != 0:
            choices = [choice for choice in action.choices or () if choice not in ("auto", "q8_0")]
            words.append(choices[0] if choices else values.get(action.metavar, "2"))
        if words[0] in ("--file", "--hf-file"):
            continue
        with patch.dict(os.environ):
            before, after = (deployment_text(settings_of(tmp_path, base, *each)[1]) for each in ((), words))
        keyless.update(words[:1] if before == after else ())
    assert keyless == {"--json", "--api-key", "--hf-token", "--no-repack"}  # The last is in the base already.


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("max_queue: -1", "line 3: serve.max_queue: '-1' is not a whole number"),
        ("temp: hot", "'hot' is not a number"),
        ("max_que: 1", "Did you mean 'max_queue'"),
        ("api_key: secret", "Did you mean 'api_key_"),
        ("chat_template_kwargs: {a: false}", "JSON goes in quotes"),
    ],
)
def test_a_bad_key(tmp_path, line, cause):
    (file := tmp_path / "d.yaml").write_text(f"model: m\nserve:\n  {line}")
    with pytest.raises(InputError, match=cause):
        load_deployment(file)


def test_an_export_gives_the_same_service_and_a_dry_run_moves_nothing(granite, tmp_path):
    flags = ("-m", granite.gguf, "--cpu-workers", 2, "--split", "layers", "-a", "team", "-np", 3, "--cpu-moe")
    file = tmp_path / "live.yaml"
    with serving(*flags, machine=ADMIN) as server:
        status = numoe_json("status", "--grpc", server.grpc)
        file.write_text(numoe("status", "--grpc", server.grpc, "--export").stdout)
        moved = tmp_path / "moved.yaml"
        moved.write_text(f"{{model: {granite.gguf}, workers: [{{}}], serve: {{grpc: '{server.grpc}'}}}}")
        moves = numoe_json("apply", "--dry-run", "-f", moved, machine=ADMIN)["moves"]
        assert "Worker cpu1 stops." in moves
        assert any(re.fullmatch(r"The experts of blocks \S+: from cpu1 to cpu0\.", move) for move in moves)
        same = numoe("apply", "--dry-run", "-f", file, "--grpc", server.grpc, machine=ADMIN)
        assert same.stdout == "Nothing would move.\n"
        assert [each.pid for each in server.client.status().workers] == [each["pid"] for each in status["workers"]]
    assert "cpu_moe: this changes nothing" in server.log
    assert (status["placement"]["split"], status["placement"]["layers"][0]["experts"]) == ("layers", ["cpu0"])

    with serving("-f", file) as server:
        again = numoe_json("status", "--grpc", server.grpc)
        assert server.client.export() == file.read_text()
    assert [again[key] for key in ("model", "context", "placement")] == ["team", status["context"], status["placement"]]


def test_the_model_changes_and_no_request_is_dropped(granite, tiny):
    other = tiny["qwen3moe"].gguf
    with serving("-m", other, *EXACTLY) as server:
        expected = server.client.generate(**SEEDED, max_tokens=9).token_ids
    with serving("-m", granite.gguf, *EXACTLY, machine=ADMIN) as server, Client(server.grpc, token="root") as admin:
        whole = server.client.generate(**SEEDED, max_tokens=3000).token_ids
        os.kill(old := server.client.status().workers[0].pid, signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(server.client.generate, **SEEDED, max_tokens=3000)
            time.sleep(0.2)
            assert admin.apply(f"model: {other}").model == other.name
            assert server.client.generate(**SEEDED, max_tokens=9).token_ids == expected
            with suppress(ProcessLookupError):
                os.kill(old, signal.SIGCONT)
            assert running.result().token_ids == whole
        wait_until(lambda: len(holders_of(server)) == 1)
        assert server.metric("numoe_generation_tokens_total", model_name=other.name) == 9


def test_apply_revives_a_service_whose_workers_cannot_come_back(granite, tmp_path):
    model = shutil.copy(granite.gguf, tmp_path / "m.gguf")
    with serving("-m", model, machine=ADMIN) as server, Client(server.grpc, token="root") as admin:
        model.unlink()
        kill_worker(server, with_holders=True)
        wait_until(lambda: server.client.status().state == "down")
        assert (server.metric("numoe_worker_up"), server.metric("numoe_state", state="down")) == (0, 1)
        assert admin.apply(f"model: {granite.gguf}").state == "serving"
        assert server.client.generate("a", max_tokens=1, ignore_eos=True).token_ids


def test_named_keys_are_limited_counted_and_read_again(granite, tmp_path):
    def ask(key):
        with Client(server.grpc, token=key) as client:
            return client.generate(token_ids=[5, 6], max_tokens=3, ignore_eos=True)

    def is_accepted(key):
        return http_get(server.http, "/v1/models", key)[0] == 200

    (keys := tmp_path / "keys").write_text(
        "# The team\r\nk1 name=ann max_requests=1  # lead\r\n\r\nk2 Name=bo priority=2"
    )
    with serving("-m", granite.gguf, "--api-key-file", keys, "--log-format", "json") as server:
        with Client(server.grpc, token="k1") as client:
            with closing(client.stream("a", ignore_eos=True, n=16)) as running:
                next(running)
                with pytest.raises(BusyError, match="1 requests at once"):
                    ask("k1")
                ask("k2")
            with pytest.raises(InputError, match="NUMOE_ADMIN_TOKEN"):
                client.export()
        with closing(http.client.HTTPConnection(server.http)) as connection:
            body = json.dumps({"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True})
            connection.request("POST", "/v1/completions", body, {"x-api-key": "k2", "X-Request-Id": "abc-1"})
            assert connection.getresponse().getheader("x-request-id") == "abc-1"
        assert 'numoe_key_tokens_total{key="bo",kind="generated"} 6.0' in http_get(server.http, "/metrics", "k2")[1]

        keys.write_text("k3 name=cy")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: is_accepted("k3"))
        keys.write_text("k4 secret-half")
        server.process.send_signal(signal.SIGHUP)
        time.sleep(0.5)
        assert [is_accepted(key) for key in ("k1", "k3", "k4", "")] == [False, True, False, False]
    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = (line for line in lines if line.get("request_id") == "abc-1")
    assert (line["key_name"], line["generated_tokens"], line["level"], line["time"][-1]) == ("bo", 3, "info", "Z")
    assert [line["message"] for line in lines[-2:]] == ["Draining.", "Stopping."]
    assert "line 1" in server.log
    assert "secret-half" not in server.log


def test_a_sweep_measures_equal_placements_once(granite):
    report = numoe_json("bench", "-m", granite.gguf, "-p", 8, "-n", 0, "-r", 1, "--sweep", "cpu_moe=true,false")
    assert [run.get("same_as") for run in report["runs"]] == [None, {"cpu_moe": True}]
