"""What deploy/ has for operators: Prometheus, the dashboard, the chart, compose and systemd."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import urllib.parse
from contextlib import ExitStack, suppress

import kubernetes_validate
import pytest
import yaml

from numoe import Client
from numoe_orchestrator.cli import flags
from tests.support import builds
from tests.support.processes import http_get, serving, start, wait_until

DEPLOY = builds.ROOT / "deploy"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(address, path):
    with suppress(OSError):
        return http_get(address, path)[0] == 200


def test_the_alert_rules():
    result = subprocess.run(
        [builds.tool("promtool"), "test", "rules", builds.TESTS / "deploy/alert_cases.yml"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", (builds.TESTS / "deploy/alert_cases.yml").read_text()))


def test_prometheus_has_data_for_every_query_of_the_dashboard(granite, tmp_path):
    def has_data(query):
        filled = query.replace("$__rate_interval", "1m").replace("$instance", ".*").replace("$layer", "1")
        status, text = http_get(address, f"/api/v1/query?{urllib.parse.urlencode({'query': filled})}")
        assert status == 200, text
        return any(each["value"][1] != "NaN" for each in json.loads(text)["data"]["result"])

    def all_have_data():
        server.client.generate("the experts " * 40, max_tokens=20, ignore_eos=True)
        return answers(address, "/-/ready") and all(map(has_data, queries))

    queries = [
        t["expr"]
        for panel in json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
        for t in panel["targets"]
    ]
    queries += re.findall(r"numoe_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())
    settings, address = shutil.copytree(DEPLOY / "prometheus", tmp_path / "settings"), f"127.0.0.1:{free_port()}"
    command = [builds.tool("prometheus"), f"--config.file={settings}/prometheus.yml", f"--web.listen-address={address}"]
    with serving("-m", granite.gguf, "--cpu-workers", 2) as server:
        (settings / "targets.yml").write_text(json.dumps([{"targets": [server.http]}]))
        with subprocess.Popen(
            [*command, f"--storage.tsdb.path={tmp_path}/data"], stderr=subprocess.DEVNULL
        ) as prometheus:
            try:
                wait_until(all_have_data, 60)
            finally:
                prometheus.kill()


def rendered(tmp_path, **values):
    (tmp_path / "values.json").write_text(json.dumps(values))
    command = [builds.tool("helm"), "template", "demo", DEPLOY / "helm/numoe", "-f", tmp_path / "values.json"]
    return list(filter(None, yaml.safe_load_all(subprocess.check_output(command))))


@pytest.mark.parametrize(
    "values", [{}, {"workers": {"count": 2}, "modelsClaim": "m", "serviceMonitor": {"enabled": True}}], ids=str
)
def test_the_chart_fits_kubernetes_schemas(tmp_path, values):
    """The ServiceMonitor's is not one of Kubernetes' own, so only its references are checked."""
    documents = rendered(tmp_path, **values)
    for document in documents:
        if document["kind"] != "ServiceMonitor":
            kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
            continue
        (service,) = (
            d for d in documents if d["metadata"].get("labels") == document["spec"]["selector"]["matchLabels"]
        )
        assert document["spec"]["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
        labels = {each["targetLabel"]: each["replacement"] for each in document["spec"]["endpoints"][0]["relabelings"]}
        assert labels == {"job": "numoe", "instance": "default/demo"}
    assert len(documents) == (6 if values else 3)


def test_the_charts_commands_start_a_working_service(granite, tmp_path):
    """Volumes are folders here, a secret's value is its key, and the worker's name is loopback."""

    def run(kind):
        (container,) = documents[kind]["spec"]["template"]["spec"]["containers"]
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_NICE"]}
        env = {
            e["name"]: e["valueFrom"]["secretKeyRef"]["key"] for e in container["env"] if e["name"].startswith("NUMOE")
        }
        words = [re.sub("=(/etc/numoe|/cache)", f"={tmp_path}", word) for word in container["command"][1:]]
        stack.enter_context(start(*words, machine=builds.HERE.with_env(**env)))
        return container

    ports = {name: free_port() for name in ("grpc", "http", "metrics", "worker")}
    values = {
        "model": {"source": str(granite.gguf)},
        "workers": {"count": 1},
        "listenHost": "127.0.0.1",
        "ports": ports,
    }
    documents = {document["kind"]: document for document in rendered(tmp_path, **values)}
    settings = documents["ConfigMap"]["data"]["deployment.yaml"]
    (tmp_path / "deployment.yaml").write_text(settings.replace("demo-worker-0.demo-worker:", "127.0.0.1:"))
    assert (
        documents["StatefulSet"]["metadata"]["name"] == documents["StatefulSet"]["spec"]["serviceName"] == "demo-worker"
    )
    with ExitStack() as stack:
        container, _ = run("Deployment"), run("StatefulSet")
        for probe in (container[f"{name}Probe"]["httpGet"] for name in ("startup", "readiness", "liveness")):
            wait_until(lambda probe=probe: answers(f"127.0.0.1:{ports[probe['port']]}", probe["path"]), 60)
        with Client(f"127.0.0.1:{ports['grpc']}", token="token") as client:
            assert len(client.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2
            assert [worker.name for worker in client.status().workers] == ["first", "worker0"]


def test_the_commands_of_compose_and_systemd_parse_and_their_files_exist():
    services = yaml.safe_load((DEPLOY / "docker/compose.yaml").read_text())["services"]
    units = [re.search(r"ExecStart=\S+ (.*)", path.read_text())[1] for path in sorted(DEPLOY.glob("systemd/*"))]
    commands = [flags.parse(words).command for words in (services["numoe"]["command"], *map(shlex.split, units))]
    assert commands == ["serve", "worker", "serve"]
    mounted = [volume.partition(":")[0] for service in services.values() for volume in service["volumes"]]
    assert all((DEPLOY / "docker" / path).exists() for path in mounted if path.startswith("."))
