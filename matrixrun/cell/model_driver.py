"""The base class of model drivers. It divides rows among replicas, and records answers and metrics."""

import importlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from matrixrun.cell import channel, hub, measurements, outputs, replicas
from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.cell.measurements import Measurements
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
class _ReplicaStats:
    load_seconds: float
    measured: Measurements
    metrics: Metrics


class ModelDriver(Driver):
    """A driver that sends a workload to a model. A subclass only has to implement `engine`."""

    def engine(self, config: Config) -> AbstractContextManager[Engine]:
        """Start one replica on the visible GPUs. Leaving the context ends all of its processes.

        An error on leaving it after the last answer is reported as a leak, and does not fail the attempt.
        """
        raise NotImplementedError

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
        cell = CellConfig(config)
        batches, out, labels = self.batches(config), outputs.begin(), self.labels(config)
        replica_count, row_sampling = self.copies(config), "row_sampling" in self.supports

        @contextmanager
        def run_replica(replica: int, barrier: replicas.Barrier) -> Iterator[_ReplicaStats]:
            start = time.monotonic()
            with self.engine(config) as engine:
                load_seconds = time.monotonic() - start
                share = [sending.rows_of_replica(batch, replica, replica_count) for batch in batches]
                barrier("run")
                if isinstance(engine, MeasuringEngine):
                    engine.begin(batches)
                start, tokens = time.monotonic(), 0
                for batch in share:
                    for answers in sending.answer_batch(engine.answer, batch, row_sampling=row_sampling):
                        answers = [labelled(answer, labels) for answer in answers]
                        outputs.append(out, answers, phase=batch.phase, replica=replica)
                        tokens += sum(tokens_of(answer, batch) for answer in answers)
                measured = Measurements(tokens=tokens, seconds=time.monotonic() - start)
                if isinstance(engine, MeasuringEngine):
                    measured = engine.end(measured)
                yield _ReplicaStats(load_seconds, measured, self.measure())

        channel.send(channel.PhaseStarted("load"))
        all_stats = replicas.run(run_replica, replica_count, ranks=memory.ranks_per_replica(cell))
        metrics = {
            **{name: max(stats.metrics[name] for stats in all_stats) for name in all_stats[0].metrics},
            "load_seconds": round(max(stats.load_seconds for stats in all_stats), 3),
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
