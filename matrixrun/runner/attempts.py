"""Tracks a running attempt, and turns its result from the node into an `Attempt`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from matrixrun.cell import outputs, score_file
from matrixrun.cell.driver import driver_traits
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.rows import with_cwd
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import ACCURACY, parse_gates
from matrixrun.core.machine import Facts
from matrixrun.core.masking import NO_SECRETS, Masker
from matrixrun.core.units import format_size
from matrixrun.node.messages import TaskRequest, TaskResult
from matrixrun.results.checks import prompts
from matrixrun.results.checks.evaluate import run_checks
from matrixrun.results.gates.metrics_file import describe_conflicts, read_metrics
from matrixrun.results.gates.workload_digest import workload_digest
from matrixrun.runner.parts import RunningParts
from matrixrun.scheduler.allocations import is_filled

_RECORDED_PACKAGES = ("python", "vllm", "torch", "ray", "transformers", "xgrammar")
# These causes leave a row without a score. An error that the engine logged has a type of its own.
_UNSCORED_CAUSES = (
    "RequestRefused",
    "RequestFailed",
    "InternalServerError",
    "ServerDisconnectedError",
    "ScoringFailed",
)


@dataclass
class RunningAttempt:
    """An attempt that has been sent to its nodes and has no result yet."""

    cell: Cell
    parts: RunningParts
    start: float
    round: int
    facts: Facts
    workarounds: tuple[str, ...] = ()
    shared_gpu: bool = False
    earlier_cells: tuple[str, ...] = ()  # The keys of those that have used its engine.
    masker: Masker = NO_SECRETS  # For the secrets that the node masks in the stored answers.

    @property
    def request(self) -> TaskRequest:
        """The request of the leading part, which has the attempt's answers and metrics."""
        return self.parts.leader.request


class _MetricsProblem(NamedTuple):
    """A fault in a cell's own metrics. It is an error if a gate depends on them, and otherwise a note."""

    message: str
    note: str
    affects_gates: bool


def build_attempt(
    running: RunningAttempt, result: TaskResult, folder: Path, cwd: Path, *, may_be_displaced: bool = False
) -> Attempt:
    """Decide how the attempt ended. A pass must also meet the workload's checks."""
    request, ending, cause, notes = running.request, result.ending, result.cause, result.notes
    config, prefix = CellConfig(request.config), request.path_prefix
    scores, workload = None, None
    out_of_memory = ending == "failed" and cause is not None and cause.kind == "oom"
    if ending == "passed" and driver_traits(config.driver).needs_model:
        cause = run_checks(config, folder / prefix, result.metrics, cwd, running.masker)
        ending = "failed" if cause else ending
        workload = None if cause else workload_digest(with_cwd(config, cwd).workload)
        if not cause and (config.workload.score or (folder / prefix / score_file.FILE).exists()):
            try:
                scores = score_file.read_scores(folder / prefix)
            except (OSError, ValueError) as error:
                message = f"cannot read the scores: {error}"
                ending, cause = "error", Cause(type="ScoringFailed", message=message, kind="assertion")
    elif ending in ("failed", "timeout") and result.lost_gpus:
        notes += tuple(f"Its GPU {gpu} was lost ({fault})." for gpu, fault in result.lost_gpus.items())
        ending = "displaced" if may_be_displaced else "error"
    elif out_of_memory and (contention := _memory_contention(running, result)):
        notes += contention
        ending = "displaced" if may_be_displaced else ending
    elif ending in ("failed", "timeout") and request.task != "attempt":
        ending = "error"
    if ending == "failed" and _could_not_be_scored(config, cause):
        ending = "error"
    # Loading the rows takes time, so it is done only where the answers are what the attempt is judged on.
    was_checked = result.ending == "passed" or (cause is not None and cause.kind == "assertion")
    if was_checked and driver_traits(config.driver).needs_model:
        notes += _store_prompts(with_cwd(config, cwd), folder / prefix, running.masker)
    own_metrics, problems = _read_own_metrics(running, result, folder)
    metrics = {**own_metrics, **result.metrics}
    for problem in problems:
        if ending == "passed" and problem.affects_gates:
            ending, cause = "error", Cause(type="BadMetrics", message=problem.message, kind="config")
        else:
            notes += (problem.note,)
    first, deciding_prefix = running.parts.all[0].place, running.parts[result.id].request.path_prefix
    return Attempt(
        number=request.number,
        start=result.start,
        end=result.end,
        ending=ending,
        node=first.node,
        gpus=first.gpus,
        round=running.round,
        cause=cause,
        log=f"{deciding_prefix}.log" if result.has_log else None,
        out=prefix if result.has_out else None,
        stacks=f"{deciding_prefix}.stacks.txt" if result.has_stacks else None,
        leaks=result.leaks,
        notes=notes,
        phase=result.phase,
        warm=result.warm,
        seeded=result.seeded,
        slowdowns=result.slowdowns,
        tests=result.tests,
        shared_gpu=running.shared_gpu,
        shared_engine=result.shared_engine,
        facts=_with_relevant_versions(running.facts, running.cell),
        workarounds=running.workarounds,
        metrics=metrics,
        scores=scores,
        hardware=_hardware(running.facts, result),
        workload=workload,
        parts=running.parts.ended(),
    )


def _read_own_metrics(
    running: RunningAttempt, result: TaskResult, folder: Path
) -> tuple[dict[str, float], list[_MetricsProblem]]:
    """Merge the parts' `metrics.json` files. Of a metric in several, the leading part's value is kept."""
    config, prefix = CellConfig(running.request.config), running.request.path_prefix
    outs = {str(running.parts.leader.place): prefix} if result.has_out else {}
    outs |= {str(part): part.out for part in running.parts.ended() if part.out and part.out != prefix}
    by_part, problems = {}, []
    for part, out in outs.items():
        try:
            by_part[part] = read_metrics(folder / out, result.metrics)
        except ValueError as error:
            # A cell without gates may keep a file of this name for a purpose of its own.
            has_gates = bool(config.gates or running.cell.gate_baseline)
            problems.append(_MetricsProblem(str(error), f"Its own metrics are left out: {error}.", has_gates))
    if conflicts := describe_conflicts(by_part):
        gated = {gate.metric for gate in parse_gates(config)}
        gated |= {ACCURACY} if running.cell.gate_baseline else set()
        for name, conflict in conflicts.items():
            message = f"{conflict}; write it in one part, or give it another name in each"
            problems.append(
                _MetricsProblem(message, f"The metric {conflict}. The first is kept.", name in gated)
            )
    return {name: value for own in reversed(by_part.values()) for name, value in own.items()}, problems


def _store_prompts(config: CellConfig, out: Path, masker: Masker) -> tuple[str, ...]:
    """Store the prompts beside the answers, if there are any. Return a note if that fails."""
    answers = out / outputs.FILE
    try:
        # lm-evaluation-harness sends its own rows.
        if not config.workload.lm_eval and answers.is_file() and answers.stat().st_size:
            prompts.write(out, config.workload, masker)
    except (OSError, WorkloadError) as error:
        return (f"The report lacks its prompts, which could not be stored: {error}",)
    return ()


def _could_not_be_scored(config: CellConfig, cause: Cause | None) -> bool:
    return config.workload.is_scored and cause is not None and cause.type in _UNSCORED_CAUSES


def _hardware(facts: Facts, result: TaskResult) -> str | None:
    if facts.gpu is None:
        return result.processor
    name = facts.gpu.name or "a logical GPU"
    # The size is rounded, since drivers of different versions reserve different amounts.
    return f"{name} with {round(facts.gpu.memory / 2**30)} GiB" if facts.gpu.memory else name


def _memory_contention(running: RunningAttempt, result: TaskResult) -> tuple[str, ...]:
    """Return a note on each other cell or process that held GPU memory reserved for this attempt."""
    if result.overruns:
        return tuple(
            f"Its neighbour {overrun.cell} held {format_size(overrun.peak)} of the GPU,"
            f" on a budget of {format_size(overrun.budget)}."
            for overrun in result.overruns
        )
    capacity = running.facts.gpu and running.facts.gpu.memory
    if capacity and is_filled(capacity, result.foreign_fraction * capacity):
        return (f"Someone else held {result.foreign_fraction:.0%} of its GPU's memory.",)
    return ()


def _with_relevant_versions(facts: Facts, cell: Cell) -> Facts:
    """Keep only the main packages and those that the cell names. An environment has hundreds."""
    if (installed := facts.versions) is None:
        return facts
    pinned = CellConfig(cell.config).environment.packages
    in_rules = (name for rule in cell.rules for name in rule.versions)
    names = [*_RECORDED_PACKAGES, *map(canonicalize_name, (*pinned, *in_rules))]
    return dataclasses.replace(facts, versions={name: installed[name] for name in names if name in installed})
