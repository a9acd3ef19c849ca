"""The base class of model drivers. It divides rows among replicas, and records answers and metrics."""

import importlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from matrixrun.cell import channel, hub, measurements, outputs, replicas
from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.cell.measurements import Measurements
from matrixrun.cell.next_cell import NextCell
from matrixrun.cell.outputs import Answer
from matrixrun.cell.sizing import memory
from matrixrun.cell.workload import adapters, sending
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches
from matrixrun.core.config import CellConfig

TOP_N = 5  # How many log-probabilities `compare` uses for each token, by default.


class Engine(Protocol):
    """One running replica of a model."""

    def answer(self, batch: Batch) -> list[Answer]:
        """Return one answer for each row, or `n` if its sampling has that, in any order."""


@runtime_checkable
class MeasuringEngine(Engine, Protocol):
    """An engine that measures a workload by itself."""

    def begin(self, batches: Sequence[Batch]) -> None:
        """Prepare for a workload. Nothing that happens before this returns is measured."""

    def end(self, totals: Measurements) -> Measurements:
        """Return what was measured since `begin`. `totals` has the answers' tokens, and the time taken."""


@dataclass(frozen=True)
class Workload:
    """One cell's rows, ready to be sent."""

    config: Config
    batches: Sequence[Batch]
    out: Path  # The attempt's folder.
    labels: dict[str, str] | None


@dataclass(frozen=True)
class _ReplicaStats:
    measured: Measurements
    metrics: Metrics


class ModelDriver(Driver):
    """A driver that sends a workload to a model. A subclass only has to implement `engine`."""

    def engine(self, config: Config) -> AbstractContextManager[Engine]:
        """Start one replica on the visible GPUs. Leaving the context ends all of its processes.

        An error on leaving it after the last answer is reported as a leak, and does not fail the attempt.
        """
        raise NotImplementedError

    def reuse_engine(self, engine: Engine, config: Config) -> Engine:
        """Return the running engine for another cell, without what earlier workloads left in its caches.

        A driver that overrides this lists `share_engine` in `supports`.
        """
        return engine

    def engine_settings(self, config: CellConfig) -> dict[str, object]:
        """Return what the workload decides about the engine, by name. Cells must agree on it to share one."""
        task = config.workload.task
        return {"workload.task": task if task in POOLING else "generate"}

    def measure(self) -> Metrics:
        """Return further metrics of one replica after its last answer. The cell records the maxima."""
        return {}

    def copies(self, config: Config) -> int:
        """Return how many processes call `engine`. Use 1 for an engine that starts its own replicas."""
        return CellConfig(config).parallel.max_replicas

    def fetch_key(self, config: Config) -> str | None:
        downloads = _list_downloads(CellConfig(config))
        return repr(downloads) if downloads else None

    def fetch(self, config: Config) -> None:
        for download in _list_downloads(CellConfig(config)):
            hub.fetch(download)

    def labels(self, config: Config) -> dict[str, str] | None:
        return labels_of(config)

    def batches(self, config: Config) -> list[Batch]:
        """Return the workload's batches, asking for the log-probabilities that `compare` needs."""
        cell = CellConfig(config)
        batches = list(load_batches(cell.workload))
        if cell.compare and cell.workload.task not in POOLING:
            top_n = cell.workload.checks.get("top_n") or TOP_N
            for index, batch in enumerate(batches):
                logprobs = max(top_n, batch.sampling.get("logprobs") or 0)
                batches[index] = replace(batch, sampling={**batch.sampling, "logprobs": logprobs})
        if cell.workload.checks.get("prompt_logprobs"):
            batches = [replace(batch, sampling={"prompt_logprobs": 0, **batch.sampling}) for batch in batches]
        return batches

    def run(self, config: Config) -> Metrics:
        results: list[Metrics] = []
        self.run_cells(config, results.append)
        return results[0]

    def run_cells(self, config: Config, after_workload: Callable[[Metrics], NextCell | None]) -> None:
        """Start the engine, and send it this cell's workload and that of each cell that follows."""
        first, replica_count = _prepare(self, config), self.copies(config)

        @contextmanager
        def run_replica(replica: int, barrier: replicas.Barrier) -> Iterator[None]:
            start = time.monotonic()
            with self.engine(config) as loaded:
                engine, workload = loaded, first
                load = {"load_seconds": round(time.monotonic() - start, 3)}
                while True:
                    barrier("run")
                    measured, metrics = self.send_workload(engine, workload, replica)
                    if not (following := barrier.gather(_ReplicaStats(measured, {**metrics, **load}))):
                        break
                    workload, variables = following
                    os.environ.update(variables)
                    engine, load = self.reuse_engine(loaded, workload.config), {}
                yield

        def reply(all_stats: list[_ReplicaStats]) -> tuple[Workload, Mapping[str, str]] | None:
            following = after_workload(_combine(all_stats))
            return (_prepare(self, following.config), following.variables) if following else None

        channel.send(channel.PhaseStarted("load"))
        ranks = memory.ranks_per_node(CellConfig(config))
        replicas.run(run_replica, replica_count, ranks=ranks, reply=reply)

    def send_workload(self, engine: Engine, workload: Workload, replica: int) -> tuple[Measurements, Metrics]:
        """Send one replica its rows and store the answers. Return what it measured, and further metrics."""
        replica_count, row_sampling = self.copies(workload.config), "row_sampling" in self.supports
        share = [sending.rows_of_replica(batch, replica, replica_count) for batch in workload.batches]
        if isinstance(engine, MeasuringEngine):
            engine.begin(workload.batches)
        start, tokens = time.monotonic(), 0
        for batch in share:
            for answers in sending.answer_batch(engine.answer, batch, row_sampling=row_sampling):
                answers = [labelled(answer, workload.labels) for answer in answers]
                outputs.append(workload.out, answers, phase=batch.phase, replica=replica)
                tokens += sum(tokens_of(answer, batch) for answer in answers)
        measured = Measurements(tokens=tokens, seconds=time.monotonic() - start)
        if isinstance(engine, MeasuringEngine):
            measured = engine.end(measured)
        return measured, self.measure()


def _prepare(driver: ModelDriver, config: Config) -> Workload:
    return Workload(config, driver.batches(config), outputs.begin(), driver.labels(config))


def _combine(all_stats: Sequence[_ReplicaStats]) -> Metrics:
    metrics = {
        **{name: max(stats.metrics[name] for stats in all_stats) for name in all_stats[0].metrics},
        **measurements.to_metrics([stats.measured for stats in all_stats]),
    }
    if note := measurements.describe_slow_client(metrics):
        channel.note(note)
    return metrics


def _list_downloads(config: CellConfig) -> list[hub.Download]:
    return [*hub.list_downloads(config).values(), *adapters.list_downloads(config)]


def import_available(modules: Iterable[str]) -> None:
    """Import the modules, and skip those that this version of the engine lacks."""
    for name in modules:
        with suppress(ImportError):
            importlib.import_module(name)


def labels_of(config: Config) -> dict[str, str] | None:
    """Return a classifier's labels by class index, or None if there are none."""
    cell = CellConfig(config)
    return hub.model_config(cell).get("id2label") if cell.workload.task == "classify" else None


def labelled(answer: Answer, labels: dict[str, str] | None) -> Answer:
    """Return the answer with its most likely label as its text, if it is a classifier's."""
    if answer.text or not answer.probabilities:
        return answer
    best = str(answer.probabilities.index(max(answer.probabilities)))
    return replace(answer, text=(labels or {}).get(best, f"LABEL_{best}"))


def tokens_of(answer: Answer, batch: Batch) -> int:
    """Count an answer's tokens for throughput: those generated, or the prompt's for a pooling task."""
    return (answer.prompt_tokens or 0) if batch.task in POOLING else len(answer.token_ids)
