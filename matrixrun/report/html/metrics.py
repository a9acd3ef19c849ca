"""Builds the data of the page's charts: latency against throughput, and each metric over history."""

import re
from collections.abc import Mapping
from typing import Any

from matrixrun.core.events import PastMetrics
from matrixrun.core.gates import metric_unit
from matrixrun.report.describe import JudgedCells
from matrixrun.report.html.string_table import format_value
from matrixrun.results.metrics import typical_metrics
from matrixrun.results.run import CellRecord, Run

_LOAD_AXIS = re.compile(r"^(workload\.)?load\b|(\b|_)(concurrency|rate|qps)$")
_LATENCY = re.compile(r"latency|ttft|tpot|itl")
_THROUGHPUT = re.compile(r".*_per_second|throughput|goodput")
_MAX_CURVES, _MAX_POINTS = 48, 100


def chart_data(run: Run, judged: JudgedCells) -> dict[str, Any]:
    """Return the charts' data. A cell is given by its index in the run."""
    curves = _curves(run, judged)
    histories: list[dict[str, Any]] = [
        {"cell": number, "runs": [_past_data(past) for past in record.metric_history]}
        for number, (record, _) in enumerate(judged)
        if record.metric_history
    ]
    swept = {name for curve in curves for point in curve["points"] for name in point["metrics"]}
    names = swept.union(*(past["metrics"] for history in histories for past in history["runs"]))
    return {
        "curves": curves[:_MAX_CURVES],
        "omittedCurves": len(curves[_MAX_CURVES:]),
        "latencies": sorted(filter(_LATENCY.match, swept), key=lambda name: (name != "latency_p50", name)),
        "throughputs": sorted(
            filter(_THROUGHPUT.match, swept), key=lambda name: ("tokens" not in name, name)
        ),
        "histories": histories,
        "units": {name: unit for name in names if (unit := metric_unit(name))},
    }


def _curves(run: Run, judged: JudgedCells) -> list[dict[str, Any]]:
    """Return a curve for each set of cells that differ only in their load."""
    axes = {name for record, _ in judged for name in record.cell.axes}
    load_axes = sorted(filter(_LOAD_AXIS.search, axes))
    curves: dict[str, list[dict[str, Any]]] = {}
    for number, (record, _) in enumerate(judged if load_axes else ()):
        load = {name: record.cell.axes[name] for name in load_axes if name in record.cell.axes}
        metrics = typical_metrics(record.attempts) if load else {}
        if any(map(_LATENCY.match, metrics)) and any(map(_THROUGHPUT.match, metrics)):
            label = " ".join(format_value(value, 20) for value in load.values())
            order = [value if isinstance(value, int | float) else float("inf") for value in load.values()]
            point = {"cell": number, "load": label, "order": order, "metrics": metrics}
            curves.setdefault(_curve_name(run, record, load), []).append(point)
    for points in curves.values():
        points.sort(key=lambda point: point.pop("order"))
    return [
        {"name": name, "points": points[:_MAX_POINTS]} for name, points in curves.items() if len(points) > 1
    ]


def _curve_name(run: Run, record: CellRecord, load: Mapping[str, Any]) -> str:
    axes = {"suite": record.cell.suite} if len(run.started.suites) > 1 else {}
    axes |= {name: value for name, value in record.cell.axes.items() if name not in load}
    others = ",".join(f"{name}={format_value(value, 80)}" for name, value in axes.items())
    return f"{others or record.cell.suite} by {', '.join(load)}"


def _past_data(past: PastMetrics) -> dict[str, Any]:
    return {"time": past.time, "run": format_value(past.run, 80), "red": past.red, "metrics": past.metrics}
