"""Cells of several parts on a real Ray cluster, whose nodes are network namespaces."""

import json
import shutil

import networked_cluster
import part_cells
import pytest
from project import eventually

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not networked_cluster.is_possible(), reason="needs network namespaces"),
]

SUITE = """
    set: {function: "part_cells:reports_variables", retry.attempts: 1}
    cases:
      spans: {set: {parallel.nodes: 2, resources.gpus: 2}}
      together: {set: {roles: {a: {}, b: {}}}}
      loses_a_node:
        set:
          parallel.nodes: 2
          driver: command
          command: [sh, -c, 'touch "$0/$(hostname)"; exec sleep 600', "%s"]
    """


def test_only_a_cell_that_spans_hosts_leaves_loopback_and_a_lost_host_ends_it(workplace):
    shutil.copy(part_cells.__file__, workplace.path)
    (started := workplace.path / "started").mkdir()
    workplace.write("suites/s.yaml", SUITE % started)
    with networked_cluster.NetworkedCluster() as cluster:
        first, second = (cluster.ask("add", 4, 1) for _ in range(2))
        arguments = ("suite=s", f"cluster.address={cluster.address}")
        process = workplace.start(*arguments, env=cluster.env, prefix=cluster.prefix)
        journal = workplace.path / "reports/latest/events.jsonl"
        eventually(
            lambda: len(list(started.iterdir())) == 2 and journal.read_text().count("CellFinished") == 2
        )
        cluster.ask("kill", second)
        run = workplace.finish(process)
        eventually(lambda: "sleep 600" not in cluster.commands())

    def seen(case):
        parts = run.cells[case]["attempts"][0]["parts"]
        variables = [json.loads((run.folder / part["log"]).read_text()) for part in parts]
        return [(one["VLLM_HOST_IP"], one["GLOO_SOCKET_IFNAME"], one["MASTER_ADDR"]) for one in variables]

    assert seen("spans") == [("10.78.0.2", "eth0", "10.78.0.2"), ("10.78.0.3", "eth0", "10.78.0.2")]
    assert seen("together") == [("127.0.0.1", "lo", "127.0.0.1")] * 2
    (lost,) = run.cells["loses_a_node"]["attempts"]
    assert (lost["cause"]["type"], lost["cause"]["part"]) == (
        "NodeLost",
        f"main on {lost['parts'][1]['node']}",
    )
    assert (lost["parts"][0]["node"].startswith(first), lost["parts"][0]["ending"]) == (True, "interrupted")
    assert "sleep 600" in (run.folder / lost["parts"][0]["stacks"]).read_text()
