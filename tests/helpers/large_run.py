"""A nightly run on eight GPUs, for the tests of report.html. The plan is real, and the attempts are made up.

`python tests/helpers/large_run.py FOLDER` stores it, and `matrixrun report FOLDER` then writes its reports.
"""

import dataclasses
import json
import random
import sys
from pathlib import Path

import builders as b

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.core.machine import Facts
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest
from matrixrun.storage.journal import Journal

SUITE = """
set: {workload: vision, engine.max_model_len: 4096, compare: {parallel.tp: 1}}
matrix:
  model: [llava_7b, pixtral_12b, qwen_vl_3b]
  parallel.tp: [1, 2, 4]
  parallel.replicas: [1, 2]
  engine.enable_prefix_caching: [false, true]
known_issues:
  compile_cache_race:
    issue: vllm-project/vllm#18851
    reason: Replicas on one node race on the torch.compile cache.
    when: {model: llava_7b, parallel.tp: ">=4", parallel.replicas: ">=2"}
    error: failed to get the hash of the compiled graph
    strict: false
"""
FACTS = Facts(versions={"vllm": "0.32.0", "torch": "2.13.0", "ray": "2.61.0"}, placed=True)
SHAPE = b.cause(
    "Attempted to assign 1024 multimodal tokens to 1008 placeholders",
    type="ValueError",
    code="inputs_embeds[is_multimodal] = flattened",
)
RACE = b.cause("vLLM failed to get the hash of the compiled graph", type="RuntimeError", kind="compile")
PORT = b.cause("[Errno 98] Address already in use", type="OSError", kind="port")
DIFFERS = b.cause("row 2 parts from the baseline at token 4", type="Mismatch", kind="mismatch")
TRENDS = {
    SHAPE: "red since run 20261223-040000 (2026-12-23); changed then: vllm 0.31.0 -> 0.32.0",
    PORT: "flaky in 3 of 20 runs (15%)",
}
ANSWERS = ("The square is red.", "It is a green circle.", "The shape is a blue triangle.")


def make_events(folder):
    """Return the run's events, and write the files that they refer to into the folder."""
    (suite := folder / "nightly.yaml").write_text(SUITE)
    plan = plan_request(RunRequest(overrides=[f"suite={suite}", "cluster=h100_x8", "history=null"]))
    suite.unlink()
    slots, rng = plan.schedule.slots, random.Random(1)
    scale = 1500 / plan.schedule.makespan
    free, later_events = {}, list(plan.skips.values())
    for cell in sorted((c for c in plan.cells if c.key in slots), key=lambda cell: slots[cell.key].start):
        slot, attempts = slots[cell.key], []
        now = max(free.get(gpu, b.START + 5) for gpu in slot.gpus)
        for number, cause in enumerate(_causes(cell), 1):
            seconds = (slot.end - slot.start) * scale * rng.uniform(0.8, 1.2) * (0.6 if cause else 1)
            place = {"start": now, "end": now + seconds, "node": slot.node, "gpus": slot.gpus}
            attempts.append(_attempt(folder, cell, number, cause, place))
            now += seconds + 2
        free.update(dict.fromkeys(slot.gpus, now))
        *tried, finished = b.attempt_events(cell, *attempts)
        differs = [events.CellCompared(cell=cell.key, baseline=cell.baseline, cause=DIFFERS)]
        later_events += [*tried, *(differs if _differs(cell) else ()), finished]
        if trend := TRENDS.get(_causes(cell)[0]):
            later_events.append(events.TrendFound(cell=cell.key, text=trend))
    scaled_slots = {
        k: dataclasses.replace(s, start=s.start * scale, end=s.end * scale) for k, s in slots.items()
    }
    return [
        b.started(
            plan.cells,
            arguments=("suite=nightly",),
            settings=plan.settings,
            nodes=plan.nodes,
            makespan=1500.0,
        ),
        *(events.CellPlanned(cell=cell, slot=scaled_slots.get(cell.key)) for cell in plan.cells),
        *later_events,
        events.RunEnded(time=max(free.values())),
    ]


def _values(cell):
    keys = ("model", "parallel.tp", "parallel.replicas", "engine.enable_prefix_caching")
    return tuple(map(cell.value, keys))


def _causes(cell):
    match _values(cell):
        case "pixtral_12b", 2 | 4, _, True:
            return [SHAPE]
        case "llava_7b", 4, 2, _:
            return [RACE]
        case "qwen_vl_3b", 1, 2, False:
            return [PORT, None]
    return [None]


def _differs(cell):
    return _values(cell) == ("qwen_vl_3b", 4, 1, True)


def _attempt(folder, cell, number, cause, place):
    out = f"{cell.folder}/attempt-{number}"
    (folder / out).mkdir(parents=True)
    log = [f"INFO [loader.py:458] Loaded shard {n} of 30" for n in range(1, 31)]
    if cause:
        frame = ['  File "vllm/model_executor/models/utils.py", line 417, in merge', f"    {cause.code}"]
        log += ["Traceback (most recent call last):", *(frame if cause.code else ()), str(cause)]
        cause = dataclasses.replace(cause, line=len(log))
    else:
        texts = [*ANSWERS[:2], "The shape is a purple kite."] if _differs(cell) else ANSWERS
        rows = [json.dumps({"format": 1, "row": row, "text": text}) for row, text in enumerate(texts)]
        (folder / out / "outputs.jsonl").write_text("\n".join(rows))
    (folder / f"{out}.log").write_text("\n".join([*log, "INFO [core.py:88] Shutting down", ""]))
    leaky = _values(cell) == ("llava_7b", 2, 1, False)
    leaks = (Leak(kind="shm", detail="/dev/shm/psm_4f1c9a2e (240 MiB)"),) if leaky else ()
    files = {"log": f"{out}.log", "out": out}
    ending = "failed" if cause else "passed"
    return b.attempt(ending, number, cause=cause, facts=FACTS, leaks=leaks, phase="run", **files, **place)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    with Journal(target) as journal:
        b.replay(make_events(target), journal)
