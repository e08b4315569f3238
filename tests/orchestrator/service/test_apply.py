"""What `apply` keeps. test_recovery.py shows that it drops no request."""

from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text
from numoe_orchestrator.config.yaml_file import parse
from numoe_orchestrator.service.applied_deployment import keys_changed_by_flags, merged
from tests.support.faults import ADMIN
from tests.support.processes import numoe_json, serving


def test_the_draft_and_the_threads_stay_until_a_file_drops_them(granite, tmp_path):
    def apply(text):
        (file := tmp_path / "new.yaml").write_text(f"model: {granite.gguf}\n{text}")
        (worker,) = numoe_json("apply", "--grpc", server.grpc, "-f", file, machine=ADMIN)["workers"]
        return worker["threads"], worker["memory"]["packed"]

    with serving("-m", granite.gguf, "-md", granite.gguf, "-t", 1, "--cpu-workers", 1, machine=ADMIN) as server:
        both = server.client.status().workers[0].memory["packed"]
        assert apply("workers: [{name: renamed, numa_node: 0}]") == (1, both)
        assert apply("draft: null") == (1, both // 2)


def test_flags_and_the_models_settings_stay_but_an_earlier_files_rules_go(tmp_path):
    def sent(text):
        """As the command writes it, and the service reads it."""
        (file := tmp_path / "new.yaml").write_text(text)
        return parse(deployment_text(load_deployment(file), keeps_stated=True), "The deployment", Deployment)

    from_file = sent("model: {source: m, step_rows: 64}\nplacement: {threads: 3, rules: [{workers: CPU}]}")
    current = from_file.changed(placement=from_file.placement.changed(repack=False, cpu_moe=True))
    flag_keys = keys_changed_by_flags(from_file, current)
    kept = merged(current, sent("model: m"), flag_keys)
    assert kept == current.changed(placement=current.placement.changed(rules=()))
    defaults = "model: {source: m, step_rows: 2048}\nplacement: {threads: null, repack: true, cpu_moe: auto}"
    assert merged(current, sent(defaults), flag_keys).model_dump() == sent("model: m").model_dump()
