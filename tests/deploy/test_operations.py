"""What deploy/ has for operators: alerts, examples, the chart, compose and systemd."""

import json
import re
import shlex
import socket
import subprocess
from contextlib import ExitStack, suppress

import kubernetes_validate
import pytest
import yaml

from numoe import Client
from numoe_orchestrator.cli import flags
from tests.support import builds
from tests.support.gpus import machine_with
from tests.support.processes import http_get, serving, start, wait_until
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model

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


@pytest.mark.parametrize("file", sorted(DEPLOY.glob("*.yaml")), ids=lambda file: file.name)
@pytest.mark.slow
def test_each_example_starts(file, tmp_path):
    """The model is a tiny one, the cards are WebGPU's first, and the sockets are this machine's first."""
    example = yaml.safe_load(file.read_text())
    path = write_gguf(tmp_path / "m.gguf", make_model("qwen3moe", num_experts=40), "qwen3moe")
    example["model"] = {"source": str(path), "context": 256}
    for worker in example["workers"]:
        worker.update({"numa_node": 0} if "numa_node" in worker else {})
        worker.update({"kind": "webgpu", "device": 0} if worker["kind"] == "cuda" else {})
    (tmp_path / "d.yaml").write_text(json.dumps(example))
    has_gpu = "cuda" in file.read_text()
    with serving("-f", tmp_path / "d.yaml", machine=machine_with("webgpu") if has_gpu else builds.HERE) as server:
        assert len(server.client.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2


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
