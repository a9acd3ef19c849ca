"""Cells of several parts, on two logical nodes of an embedded Ray."""

import json
import shutil
import signal
from importlib.util import find_spec

import part_cells
import pytest
import stub_server
from project import Project, eventually

SUITE = """
    set: {cluster: {nodes: 2, gpus: 2, cpus: 8}, retry.attempts: 1, timeout.total: 120}
    cases:
      nodes: {set: {function: "part_cells:reports_variables", parallel.nodes: 2, resources.gpus: 4}}
      again: {set: {function: "part_cells:reports_variables", parallel.nodes: 2}}
      alone: {set: {function: "part_cells:reports_variables"}}
      differs: {set: {function: "part_cells:reports_loss", parallel.nodes: 2, gates.steps.min: 9}}
      gated: {set: {function: "part_cells:reports_loss", parallel.nodes: 2, gates.loss.max: 0.6}}
      raises: {set: {function: "part_cells:follower_raises", parallel.nodes: 2}}
      closes: {set: {function: "part_cells:follower_raises_after_closing", parallel.nodes: 2}}
      killed: {set: {function: "part_cells:follower_is_killed", parallel.nodes: 2}}
      hangs: {set: {function: "part_cells:all_hang", parallel.nodes: 2, timeout.silence: 3}}
      quiet: {set: {function: "part_cells:follower_is_quiet", parallel.nodes: 2, timeout.silence: 3}}
      skips: {set: {function: "part_cells:follower_skips", parallel.nodes: 2}}
      command:
        set: {parallel.nodes: 2, command: [sh, -c, 'test $MATRIXRUN_NODE_RANK = 0 || { sleep 1; exit 4; }']}
      companion:
        set:
          vars.greeting: hello
          roles:
            server: {function: "part_cells:serves", companion: true, vars.greeting: welcome}
            client: {function: "part_cells:asks"}
      server:
        set:
          driver: openai
          model: {id: stub, heads: 1, kv_heads: 1, layers: 1, head_dim: 1, weights: 1MiB, dtype: float32}
          server.command: [python, stub_server.py, "--port={port}"]
          workload.data: [one two three]
          resources: {gpus: 0, memory: 64MiB}
          roles: {cache: {command: [sleep, "600"], companion: true}, main: {}}
      companion_dies:
        set:
          roles:
            client: {command: [sleep, "600"]}
            server: {function: "part_cells:exits_with_3", companion: true}
    """
ALL_REDUCE = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}")
    dist.destroy_process_group()
    """

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("parts"))
    for module in (part_cells, stub_server):
        shutil.copy(module.__file__, project.path)
    project.write("suites/s.yaml", SUITE)
    outcome = project.run("suite=s")
    eventually(lambda: not project.processes())
    return outcome


def attempt(run, case):
    (only,) = run.cells[case]["attempts"]
    return only


def logs(run, case):
    return [(run.folder / part["log"]).read_text() for part in attempt(run, case)["parts"]]


def test_a_cell_passes_only_if_all_of_its_parts_do(run):
    failed = dict.fromkeys(["raises", "closes", "killed", "command", "companion_dies"], "failed")
    passed = dict.fromkeys(["nodes", "again", "alone", "quiet", "companion", "server", "differs"], "passed")
    others = {"hangs": "timeout", "skips": "skipped", "gated": "error"}

    assert run.verdicts == {**passed, **failed, **others}, run.output


def test_each_part_has_its_own_node_gpus_log_and_variables(run):
    record, (first, second) = attempt(run, "nodes"), map(json.loads, logs(run, "nodes"))

    assert [(part["role"], part["node"], part["gpus"]) for part in record["parts"]] == [
        ("main", "node-0", ["0", "1"]),
        ("main", "node-1", ["0", "1"]),
    ]
    assert (record["node"], record["gpus"]) == ("node-0", ["0", "1"])
    assert (first["MATRIXRUN_NODE_RANK"], second["MATRIXRUN_NODE_RANK"]) == ("0", "1")
    assert first["MATRIXRUN_NODES"] == second["MATRIXRUN_NODES"] == "2"
    assert first["MASTER_PORT"] == second["MASTER_PORT"]
    assert first["MATRIXRUN_PORT"] != second["MATRIXRUN_PORT"]
    assert {first["MASTER_ADDR"], second["MATRIXRUN_HOST"], second["VLLM_HOST_IP"]} == {"127.0.0.1"}
    assert (record["metrics"]["rank0"], record["metrics"]["rank1"]) == (1, 1)


def test_a_metric_on_which_the_parts_differ_is_an_error_if_gated_and_otherwise_a_note(run):
    conflict = "loss is 0.5 in main on node-0, and 1.5 in main on node-1"

    assert attempt(run, "gated")["cause"]["message"].startswith(conflict)
    assert attempt(run, "differs")["notes"] == [f"The metric {conflict}. The first is kept."]
    assert attempt(run, "differs")["metrics"]["loss"] == 0.5


def test_a_cell_of_one_part_has_the_same_variables_and_its_old_file_names(run):
    record, (seen,) = attempt(run, "alone"), map(json.loads, logs(run, "alone"))

    assert (seen["MATRIXRUN_ROLE"], seen["MATRIXRUN_NODE_RANK"], seen["MATRIXRUN_NODES"]) == (
        "main",
        "0",
        "1",
    )
    assert record["log"] == record["parts"][0]["log"]
    assert record["log"].endswith("/attempt-1.log")


@pytest.mark.parametrize(
    ("case", "type", "part"),
    [
        ("raises", "IndexError", "main on node-1"),
        ("closes", "IndexError", "main on node-1"),
        ("killed", "SIGKILL", "main on node-1"),
        ("command", "ExitStatus", "main on node-1"),
        ("companion_dies", "ExitStatus", "server on node-"),
    ],
)
def test_the_cause_is_the_first_real_fault_with_its_role_and_node(run, case, type, part):
    record = attempt(run, case)

    assert (record["cause"]["type"], record["cause"]["part"][: len(part)]) == (type, part)
    assert record["log"] == record["parts"][1]["log"]


def test_the_part_that_a_failure_ends_has_its_stack_saved(run):
    first = attempt(run, "raises")["parts"][0]

    assert first["ending"] == "interrupted"
    assert "== pid" in (run.folder / first["stacks"]).read_text()


def test_every_report_names_the_part_and_has_the_log_of_each(run):
    logs = [part["log"] for part in attempt(run, "companion_dies")["parts"]]

    for text in (run.output, *((run.folder / name).read_text() for name in ("summary.md", "junit.xml"))):
        assert "server on node-" in text
        assert [log for log in logs if log not in text] == []


def test_a_hang_saves_the_stacks_of_all_parts(run):
    record = attempt(run, "hangs")

    assert "no progress in any part for 3 s" in record["cause"]["message"]
    assert all(part["stacks"] for part in record["parts"])


def test_a_companion_serves_with_its_own_config_and_is_ended_without_a_leak(run):
    record = attempt(run, "companion")

    assert logs(run, "companion")[1] == "hello got welcome\n"
    assert [(part["role"], part["ending"]) for part in record["parts"]] == [
        ("server", "passed"),
        ("client", "passed"),
    ]
    assert (record["leaks"], record["log"]) == ([], record["parts"][1]["log"])


def test_a_model_cell_has_the_answers_and_metrics_of_its_own_part(run):
    record = attempt(run, "server")

    assert record["out"].endswith("/attempt-1.main-0")
    assert (run.folder / record["out"] / "outputs.jsonl").exists()
    assert "tokens_per_second" in record["metrics"]


def test_an_interrupted_cell_is_resumed_with_all_of_its_parts(workplace):
    script = "touch started-$MATRIXRUN_NODE_RANK; test -e go || sleep 600"
    workplace.write(
        "suites/s.yaml", f"set: {{cluster.nodes: 2, parallel.nodes: 2, command: [sh, -c, '{script}']}}"
    )
    process = workplace.start("suite=s")
    eventually(lambda: len(list(workplace.path.glob("started-*"))) == 2)
    process.send_signal(signal.SIGINT)
    stopped = workplace.finish(process)
    workplace.write("go", "")
    resumed = workplace.run("resume", stopped.folder)

    endings = [[part["ending"] for part in one["parts"]] for one in resumed.cells["default"]["attempts"]]
    assert (resumed.code, endings) == (0, [["interrupted"] * 2, ["passed"] * 2]), resumed.output


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_torchrun_needs_no_flags_to_span_two_nodes(workplace):
    workplace.write("all_reduce.py", ALL_REDUCE)
    command = "[python, -m, torch.distributed.run, all_reduce.py]"
    run = workplace.run(f"command={command}", "parallel.nodes=2", "cluster.nodes=2")

    assert run.code == 0, run.output
    assert ["has 3" in log and f"rank {n} of 2" in log for n, log in enumerate(logs(run, "default"))] == [
        True
    ] * 2
