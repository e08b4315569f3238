"""Drives known load, a kill and an `apply` past a real Prometheus, and checks each query of the dashboard."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
import urllib.parse
from contextlib import contextmanager

import pytest

from numoe import Client, InputError
from tests.deploy.test_operations import DEPLOY, answers, free_port
from tests.support import builds
from tests.support.faults import ADMIN, EXACTLY, kill_worker
from tests.support.processes import http_get, serving, wait_until
from tests.support.tiny_models import random_tokens

DASHBOARD = DEPLOY / "grafana/dashboard.json"
SCRAPE_SECONDS = 0.1
PROMPT_TOKENS = 1500
NEW_TOKENS = 300


def panels():
    listed = json.loads(DASHBOARD.read_text())["panels"]
    return [panel for top in listed for panel in (top, *top.get("panels", ())) if panel["type"] != "row"]


def test_the_dashboard_is_current_and_explains_itself():
    assert subprocess.check_output([sys.executable, DASHBOARD.with_suffix(".py")]) == DASHBOARD.read_bytes()
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in panels())


@contextmanager
def prometheus_for(server, folder):
    """Gives a function that answers a query with its values, by their labels other than the instance."""

    def ask(query):
        status, text = http_get(address, f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        assert status == 200, text
        results = json.loads(text)["data"]["result"]
        assert all(each["metric"].pop("instance") == server.http for each in results)
        return {",".join(each["metric"].values()): float(each["value"][1]) for each in results}

    settings, address = shutil.copytree(DEPLOY / "prometheus", folder / "settings"), f"127.0.0.1:{free_port()}"
    (settings / "targets.yml").write_text(json.dumps([{"targets": [server.http]}]))
    file = settings / "prometheus.yml"
    file.write_text(file.read_text().replace("scrape_interval: 5s", "scrape_interval: 100ms"))
    command = [builds.tool("prometheus"), f"--config.file={file}", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, f"--storage.tsdb.path={folder}/data"], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: answers(address, "/-/ready") and ask("numoe_state"), 60)
            yield ask
        finally:
            process.kill()


@pytest.mark.slow
def test_each_panel_shows_what_was_counted(granite, tmp_path):
    def wait_for_scrapes():
        now = time.time()
        wait_until(lambda: ask("max by (instance) (timestamp(numoe_state))").get("", 0) > now + 3 * SCRAPE_SECONDS)

    def timed_request(seed):
        """Returns the seconds to the first token, and between the later ones."""
        started = time.monotonic()
        options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": 1}
        times = [
            time.monotonic() for _ in server.client.stream(token_ids=random_tokens(PROMPT_TOKENS, seed), **options)
        ]
        wait_for_scrapes()
        return times[0] - started, (times[-1] - times[0]) / (NEW_TOKENS - 1)

    flags = ("-m", granite.gguf, "--cpu-workers", 2, "--draft-max", 0, *EXACTLY)
    with serving(*flags, machine=ADMIN) as server, prometheus_for(server, tmp_path) as ask:
        wait_for_scrapes()
        began = time.monotonic()
        wait_for_scrapes()
        kill_worker(server, 1)
        wait_until(lambda: server.metric("numoe_worker_restarts_total") and server.client.status().state == "serving")
        wait_for_scrapes()
        applied = time.monotonic()
        with Client(server.grpc, token="root") as admin:
            admin.apply()
        wait_for_scrapes()
        lowest = ask(
            f"min by (instance) (min_over_time(numoe_worker_up[{int(1000 * (time.monotonic() - applied))}ms]))"
        )
        assert lowest == {"": 1}

        first_tokens, gaps = zip(*map(timed_request, (1, 2, 3, 4, 4)), strict=True)
        with pytest.raises(InputError):
            server.client.generate(token_ids=[-1])
        wait_for_scrapes()
        workers = server.client.status().workers
        rows_by_expert = server.client.routing()[1]

        seconds = round(time.monotonic() - began, 3)
        shown = {}
        for panel in panels():
            queries = [target["expr"].replace("$instance", ".*").replace("$layer", "1") for target in panel["targets"]]
            shown[panel["title"]] = [
                ask(each.replace("$__rate_interval", f"{int(1000 * seconds)}ms")) for each in queries
            ]
        for name in re.findall(r"numoe_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()):
            assert ask(name), name

    def rate(count):
        return pytest.approx(count / seconds, rel=0.06)

    cached = (PROMPT_TOKENS - 1) // 32 * 32
    computed = 5 * PROMPT_TOKENS - cached
    slack = 0.03  # A client hears of a token later than the service.
    median_first_token = pytest.approx(statistics.median(first_tokens), rel=0.25, abs=slack)
    expected = {
        "Serving": [{"": 1}],
        "Prompt speed": [{"": rate(computed)}],
        "Generation speed": [{"": rate(5 * NEW_TOKENS)}],
        "First token": [{"": median_first_token}],
        "Errors": [{"": 0}],
        "AMX": [{"": 0}],
        "Prompt tokens": [{"": rate(computed)}, {"": rate(cached)}],
        "Generated tokens": [{"": rate(5 * NEW_TOKENS)}],
        "Requests now": [{"": 0}, {"": 0}],
        "Time in the queue": [{"": pytest.approx(0, abs=0.1)}, {"": pytest.approx(0, abs=0.5)}],
        "Time to the first token": [
            {"": median_first_token},
            {"": pytest.approx(max(first_tokens), rel=0.25, abs=slack)},
        ],
        "Outcomes": [{"length": rate(5)}, {"invalid": rate(1)}],
        "Caches": [{"": 0}, {"": pytest.approx(cached / (5 * PROMPT_TOKENS))}],
        "Preemptions": [{"": 0}],
        "Expert cache hits": [dict.fromkeys(("cpu0", "cpu1"), pytest.approx(float("nan"), nan_ok=True))],
        "Expert cache queries": [{"cpu0": 0, "cpu1": 0}],
        "Expert cache traffic": [{"cpu0": 0, "cpu1": 0}],
        "Generated tokens by key": [{"unnamed": rate(5 * NEW_TOKENS)}],
        "Workers": [{"cpu0": 1, "cpu1": 0}],
        "Resident memory": [{each.name: pytest.approx(each.resident_bytes, rel=0.1) for each in workers}],
        "Block $layer": [
            {
                str(expert): pytest.approx(rows / sum(rows_by_expert), abs=0.01)
                for expert, rows in enumerate(rows_by_expert)
            }
        ],
    }
    assert {title: shown.pop(title) for title in expected} == expected

    # The test knows only bounds for the rest.
    median_gap, worst_gap = (each[""] for each in shown.pop("Time between tokens"))
    assert 0 < median_gap <= worst_gap
    assert median_gap < 1.25 * max(gaps) + 0.001
    working_seconds = sum(first_tokens) + NEW_TOKENS * sum(gaps)
    assert all(0 < share * seconds < 1.1 * working_seconds + 0.1 for share in shown.pop("Busy")[0].values())
    bytes_a_step = sum(shown.pop("Weights read")[0].values()) * seconds / (5 * NEW_TOKENS)
    assert 0.2 < bytes_a_step / sum(each.memory["packed"] for each in workers) < 1
    assert 0 < shown.pop("Memory bandwidth in use (estimate)")[0][""] < 1
    assert not shown
