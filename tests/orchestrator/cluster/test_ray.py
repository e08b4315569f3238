"""Ray contacts outside addresses unasked, so it runs in a network namespace that has only loopback."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.native.test_kernels import run_cases
from tests.support import builds

ALONE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


@pytest.mark.slow
def test_a_ray_cluster_runs_a_deployment_and_replaces_a_killed_worker(granite):
    builds.tool("unshare")
    builds.tool("ip")
    trial = subprocess.run([*ALONE, "true"], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if "Operation not permitted" in trial.stderr:
        pytest.skip("Ray runs only in a network namespace, which the kernel does not permit here")
    assert trial.returncode == 0, trial.stderr
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep for Ray's sockets.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {"HOME": home, "RAY_TMPDIR": home, "XDG_CACHE_HOME": home, "NUMOE_TEST_MODEL": str(granite.gguf)}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null"}
        run_cases(
            "",
            builds.Machine(ALONE, env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
            "orchestrator/cluster/ray_cases.py",
        )
