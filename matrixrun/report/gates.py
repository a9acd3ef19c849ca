"""Describes metrics, and gated ones beside their baselines, in the wording that all reports share."""

from collections.abc import Iterator
from typing import NamedTuple

from matrixrun.core.baseline import GateResult
from matrixrun.core.gates import ACCURACY, format_metric
from matrixrun.report.describe import JudgedCells
from matrixrun.results.metrics import typical_metrics
from matrixrun.results.run import CellRecord

GatedCell = tuple[CellRecord, tuple[GateResult, ...]]
_WORST_FIRST = ("failed", "error", "noisy", "new", "passed")
_MAIN_LOAD_METRICS = ("ttft_p50", "ttft_p99", "latency_p50", "tokens_per_second")


class GateText(NamedTuple):
    """The columns of one gated metric. Each is "" if it does not apply."""

    value: str
    baseline: str
    change: str
    limits: str


def gated_cells(judged: JudgedCells) -> list[GatedCell]:
    """Return the cells that have gates, the worst first. Those with a baseline precede their siblings."""
    cells = [(record, judgement.gates) for record, judgement in judged if judgement.gates]
    return sorted(cells, key=lambda cell: min(map(_rank, cell[1])))


def gate_text(gate: GateResult) -> GateText:
    value, baseline = (
        "" if n is None else format_metric(gate.metric, n) for n in (gate.value, gate.baseline)
    )
    change = ""
    if gate.value is not None and gate.baseline:
        change = f"{(gate.value - gate.baseline) / abs(gate.baseline):+.1%}"
    return GateText(value or "not measured", baseline, change, ", ".join(gate.limits))


def describe_gate(gate: GateResult) -> str:
    """Return one line such as "ttft_p99 0.9 s, baseline 0.6 s (+50.0%); max_rise 5%"."""
    text = gate_text(gate)
    parts = [f"{gate.metric} {text.value}"]
    if text.baseline:
        parts.append(f"baseline {text.baseline}" + (f" ({text.change})" if text.change else ""))
    elif gate.state == "new":
        parts.append("no baseline yet")
    return "; ".join(filter(None, [", ".join(parts), text.limits, gate.detail]))


def describe_main_metrics(record: CellRecord) -> str:
    """Return what a scorer and a load measured, such as "accuracy 0.8", or "" if the cell has neither."""
    metrics = typical_metrics(record.attempts)
    names = (ACCURACY, *(_MAIN_LOAD_METRICS if "requests_per_second" in metrics else ()))
    return ", ".join(f"{name} {format_metric(name, metrics[name])}" for name in names if name in metrics)


def noise_warnings(judged: JudgedCells) -> Iterator[str]:
    for record, judgement in judged:
        for gate in judgement.gates:
            if gate.state == "noisy":
                yield f"{record.cell.id} may have regressed: {describe_gate(gate)}."


def _rank(gate: GateResult) -> tuple[int, bool]:
    return _WORST_FIRST.index(gate.state), gate.baseline is None
