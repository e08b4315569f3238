import time

import pytest
import yaml

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text

CLEAN = """\
version: 1
model: {source: owner/name, quantize: q4_0, context: 8192}
workers:
  - {name: a, kind: cpu, numa_node: 0}
  - {name: b, cpus: 32-35}
placement:
  gpu_layers: all
  cpu_moe: true
  no_host: false
  split: experts
serve: {grpc: "127.0.0.1:50052", http: "[::1]:8081"}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "d.yaml").write_bytes(text.encode(encoding))
        return load_deployment(tmp_path / "d.yaml")

    return load


def test_every_key(load):
    assert load(CLEAN).model_dump(exclude_unset=True, exclude_none=True, warnings=False) == {
        "version": 1,
        "model": {"source": "owner/name", "quantize": "q4_0", "context": 8192},
        "workers": (
            {"name": "a", "kind": "cpu", "numa_node": 0},
            {"name": "b", "cpus": (32, 33, 34, 35)},
        ),
        "placement": {
            "gpu_layers": "all",
            "cpu_moe": True,
            "no_host": False,
            "split": "experts",
        },
        "serve": {"grpc": ("127.0.0.1", 50052), "http": ("::1", 8081)},
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "  \r\n\r\n"), "utf-8"),
        (f"---\n# A comment\n{CLEAN}---\n", "utf-8"),
        (CLEAN.replace("cpu_moe: true", "CPU-MoE: Yes").replace("no_host: false", "no-host: OFF"), "utf-8"),
        (CLEAN.replace("q4_0", "Q4_0").replace("8192", '"8192"').replace("32-35", "[32, 33-35]"), "utf-8"),
        (CLEAN.replace("  split:", "  offload_rows:\n  split:"), "utf-8"),
        (CLEAN.replace(" ", "\xa0"), "utf-8"),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(load, text, encoding):
    assert load(text, encoding) == load(CLEAN)


def test_one_is_not_true(load):
    values = [load(f"model: m\nplacement: {{cpu_moe: {text}}}").placement.cpu_moe for text in ("1", "true", "0")]
    assert list(map(repr, values)) == ["1", "True", "0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("cpu_moe", "cpu_mo"), "line 8: unknown key 'cpu_mo'. Did you mean 'cpu_moe'"),
        (CLEAN.replace("model:", "modle:"), "line 2: unknown key 'modle'. Did you mean 'model'"),
        (CLEAN.replace("cpus:", "cpu:"), "line 5: unknown key 'cpu'. Did you mean 'cpus'"),
        (CLEAN.replace("context", "contxt"), "line 2: unknown key 'contxt'. Did you mean 'context'"),
        (CLEAN.replace("  split", "split"), "line 10: unknown key 'split'. It belongs under 'placement'"),
        (CLEAN + "zzz: 1", "line 12: unknown key 'zzz'. The keys here are version, model"),
        (CLEAN.replace("no_host", "cpu-moe"), "line 9: 'cpu_moe' is already set on line 8"),
        (CLEAN.replace("experts", "rows"), "line 10: placement.split: 'rows' is not one of: auto, width"),
        (CLEAN.replace("8192", "lots"), "line 2: model.context should be a valid integer"),
        (CLEAN.replace("32-35", "35-32"), "line 5: .*not a list of CPUs"),
        (CLEAN.replace("32-35", "0-99999999999"), "line 5: .*not a list of CPUs"),
        (CLEAN.replace("name: b", "name: a"), "two workers are named 'a'"),
        (CLEAN.replace("version: 1", "version: 2"), "line 1: version should be 1"),
        (CLEAN.replace("  cpu_moe", "\tcpu_moe"), "line 8: .*spaces, not tabs"),
        (CLEAN.replace("cpus: 32-35", "address: 'b:1', numa_node: 0"), "line 5: .*a remote worker has"),
        (CLEAN + "---\nmodel: other", "line 13: a second document"),
        ("", "model needs a value"),
        ("- a list", "should hold keys and values"),
        ("a: &a [*a]", "nested 16 deep"),
        ("[" * 5000, "nested more than"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "20000 values",
        ),
        (f"a: &a {'x' * 9999}\nb: [{'*a,' * 200}]", "aliases expand to more than"),
        ("model: m\nplacement: {a.b: 1}", "line 2: unknown key 'a.b'"),
        ('model: "a\\0"', "line 1: .* is not a character"),
        ('model: "\\ud800"', "line 1: .* is not a character"),
        ('model: "\\UFFFFFFFF"', "too large a number"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_located(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_a_file_full_of_wide_ranges_is_read_quickly(load):
    start = time.process_time()
    (worker,) = load(f"model: m\nworkers: [{{cpus: '{'2-8191,' * 36_000}0'}}]").workers
    assert worker.cpus == (0, *range(2, 8192))
    assert time.process_time() - start < 2


ANCHORS = """\
model: m
workers:
  - &a {name: a, numa_node: 0, memory: 1GiB}
  - &b {name: b, numa-node: 1, cpus: 4-7}
"""


@pytest.mark.parametrize(
    ("worker", "numa_node", "memory", "cpus"),
    [
        ("{<<: *a, name: c}", 0, 1 << 30, None),
        ("{name: c, <<: *a, NUMA-node: 2}", 2, 1 << 30, None),
        ("{<<: [*a, *b], name: c}", 0, 1 << 30, (4, 5, 6, 7)),
        ("{<<: [*b, *a], name: c}", 1, 1 << 30, (4, 5, 6, 7)),
        ("{<<: {<<: [*a], memory: 2GiB}, name: c}", 0, 2 << 30, None),
        ("{<<: *a, <<: *b, name: c}", 1, 1 << 30, (4, 5, 6, 7)),
        ("{'<<': *a, name: c}", 0, 1 << 30, None),
    ],
)
def test_merge_keys(load, worker, numa_node, memory, cpus):
    merged = load(f"{ANCHORS}  - {worker}").workers[2]
    assert (merged.name, merged.numa_node, merged.memory, merged.cpus) == ("c", numa_node, memory, cpus)


def test_a_mapping_that_merges_can_be_used_twice(load):
    deployment = load("model: &m {<<: {source: a, context: 8}, context: 64}\ndraft: {model: *m}")
    assert deployment.model.context == deployment.draft.model.context == 64


def merges_of_merges(levels, width):
    lines = ["m0: &m0 {a: 1}"]
    for level in range(1, levels + 1):
        aliases = ", ".join([f"*m{level - 1}"] * width)
        lines.append(f"m{level}: &m{level} {{<<: [{aliases}]}}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ANCHORS + "  - {<<: 3}", "line 5: unknown key '<<'"),
        (ANCHORS + "  - {<<: [*a, 3]}", "line 5: unknown key '<<'"),
        (ANCHORS + "  - {<<: *a, name: c, name: d}", "line 5: 'name' is already set on line 5"),
        (ANCHORS + "  - <<: *a\n    memory: lots", "line 6: workers.memory"),
        ("model:\n  <<:\n    source: m\n    context: lots", "line 4: model.context"),
        ("a: &a {<<: *a}", "nested 16 deep"),
        ("a: &a {<<: [*a, *a]}", "nested 16 deep"),
        (merges_of_merges(levels=7, width=100), "line .: a file may have 20000 values"),
        (f"a: &a {{b: {'x' * 9999}}}\nc: {{<<: [{'*a,' * 200}]}}", "aliases expand to more than"),
    ],
    ids=range(9),
)
def test_merges_keep_the_limits_and_the_lines(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_values_are_written_as_people_write_them(load):
    deployment = load(
        "model: {source: owner/name, step_rows: 2048}\n"
        "workers: [{cpus: [0, 1, 2, 5], memory: 2GiB}, {address: '[::1]:9', memory: 900MB}]\n"
        "placement: {override_tensor: 'a{1,2}=CPU', threads: null, rules: [{experts: 0-3, workers: CPU}]}"
    )
    expected = {
        "version": 1,
        "model": {"source": "owner/name"},
        "workers": [{"cpus": "0-2,5", "memory": "2048MiB"}, {"memory": 900_000_000, "address": "[::1]:9"}],
        "placement": {"override_tensor": ["a{1,2}=CPU"], "rules": [{"experts": "0-3", "workers": ["CPU"]}]},
    }
    assert yaml.safe_load(deployment_text(deployment)) == expected

    expected["model"]["step_rows"] = 2048
    expected["placement"]["threads"] = None
    assert yaml.safe_load(deployment_text(deployment, keeps_stated=True)) == expected
