"""What `matrixrun plan` prints."""

import json

from scheduler_helpers import GIB, make_config, make_node

from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.events import CellSkipped
from matrixrun.core.rule import Rule
from matrixrun.core.settings import ClusterSettings
from matrixrun.report.plan import plan_json, plan_text
from matrixrun.scheduler.demand import compute_demand, estimate_seconds
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.schedule import schedule

NODES = [make_node("a", [80, 80], cpus=4, memory=16 * GIB)]
RULE = Rule(name="race", issue="o/r#1", link="https://example.org/1", reason="They race.", origin="s.yaml:1")


def cell(name, seconds=10, resources=None, **fields):
    config = make_config(estimate=seconds, resources=resources or {})
    return Cell(suite="s", id=name, axes={"name": name}, config=config, **fields)


def planned(cells, skipped=()):
    skips = {f"s:{name}": CellSkipped(cell=f"s:{name}", reason="needs 4 GPUs") for name in skipped}
    jobs = [
        Job(c.key, compute_demand(CellConfig(c.config)), estimate_seconds(CellConfig(c.config)))
        for c in cells
        if c.key not in skips
    ]
    return cells, skips, schedule(jobs, NODES, ClusterSettings())


def example():
    eager = {"engine.enforce_eager": True, "workload.rows": 3}
    cells = [
        cell("wide", 20, {"gpus": 2}, adjusted=eager, rules=(RULE,)),
        cell("whole", 40, adjusted=eager),
        cell("half1", 20, {"gpu_memory": 30 * GIB}),
        cell("half2", 30, {"gpu_memory": 30 * GIB}),
        cell("host", 30, {"gpus": 0}),
        cell("huge", 10, {"gpus": 4}),
    ]
    return planned(cells, ["huge"])


EXPECTED = """\
6 cells: 5 to run, 1 skipped, on 1 node with 2 GPUs of 80 GiB, 4 cores and 16 GiB of memory

  1  wide   20s on 2 GPUs, 1 core, 2 GiB of memory
       xfail rule race (https://example.org/1)
  2  whole  40s on 1 GPU, 1 core, 2 GiB of memory
       a note
  3  half1  20s on 30 GiB of 1 GPU, 1 core, 2 GiB of memory
  4  half2  30s on 30 GiB of 1 GPU, 1 core, 2 GiB of memory
  5  host   30s on 1 core, 2 GiB of memory
  6  huge   skipped
       needs 4 GPUs

Adjusted
  cells 1-2: engine.enforce_eager=true workload.rows=3

Rules
  cell 1: xfail race: They race. (https://example.org/1)

  GPU 0      |[1==========[2=====================|
  GPU 1      |[1==========###########======......|
  CPU lane 1 |[5================.................|
             0                               1m00s
  [N== cell N   # several or brief cells   . idle

Predicted time 1m00s, lower bound 1m00s"""


def test_text():
    assert plan_text(*example(), NODES, {"s:whole": ["a note"]}, 50) == EXPECTED


def test_json():
    found = json.loads(json.dumps(plan_json(*example())))
    assert (found["format"], found["makespan"], len(found["cells"])) == (1, 60, 6)
    wide, *_, huge = found["cells"]
    assert (wide["gpus"], wide["node"], wide["rules"], wide["skip"]) == (["0", "1"], "a", ["race"], None)
    assert (huge["skip"], huge["start"], huge["gpus"]) == ("needs 4 GPUs", None, [])
    assert huge["resources"]["gpus"] == 4


def test_control_characters_are_shown_escaped():
    text = plan_text(*planned([cell("a\x1b[2J\nb", adjusted={"vars.x": "\x07"})]), NODES, {}, 80)
    assert "a\\x1b[2J\\nb" in text
    assert "vars.x=\\x07" in text


def test_a_large_plan_stays_short_and_says_what_it_left_out():
    cells = [cell(str(n), adjusted={"vars.n": n}) for n in range(1000)]
    text = plan_text(*planned(cells, ["998", "999"]), NODES, {}, 80)
    assert len(text.splitlines()) < 250
    assert f"GPU 0 |{'#' * 70}|" in text
    assert "800 more cells" in text
    assert "cells 999-1000: needs 4 GPUs" in text


def test_a_plan_with_nothing_to_run():
    assert "0 to run, 1 skipped" in plan_text(*planned([cell("a")], ["a"]), NODES, {}, 80)
