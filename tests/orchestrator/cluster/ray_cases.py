"""test_ray.py runs this file, where it can reach nothing but loopback."""

import os
import signal
import socket

import psutil
from ray.cluster_utils import Cluster

from tests.support import builds
from tests.support.faults import EXACTLY, SEEDED, deployment
from tests.support.processes import serving, wait_until


def test_two_nodes(tmp_path):
    def pids():
        return [worker.pid for worker in server.client.status().workers]

    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
    try:
        nodes = {cluster.add_node(**node).all_processes["raylet"][0].process.pid for _ in range(2)}
        file = deployment(tmp_path, os.environ["NUMOE_TEST_MODEL"], [{"ray": 1}, {"ray": 1}])
        with serving("-f", file, *EXACTLY, machine=builds.HERE.with_env(RAY_ADDRESS=cluster.address)) as server:
            before, expected = pids(), server.client.generate(**SEEDED, max_tokens=200).token_ids
            assert {parent.pid for pid in before for parent in psutil.Process(pid).parents()} >= nodes
            stream = server.client.stream(**SEEDED, max_tokens=200)
            pieces = [next(stream)]
            os.kill(before[1], signal.SIGKILL)
            assert [token for piece in (*pieces, *stream) for token in piece.token_ids] == expected
            after = pids()
            assert (after[0], after[1] not in (0, before[1])) == (before[0], True)
            workers = list(map(psutil.Process, after))
        wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))
    finally:
        cluster.shutdown()
