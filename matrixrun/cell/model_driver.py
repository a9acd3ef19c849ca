"""What all drivers of a model share: rows in, replicas, answers out, metrics."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from matrixrun.cell import channel, hub, outputs, replicas
from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.cell.outputs import Answer
from matrixrun.cell.sizing import memory
from matrixrun.cell.workload import adapters
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches
from matrixrun.core.config import CellConfig

TOP_N = 5


class Engine(Protocol):
    def answer(self, batch: Batch) -> list[Answer]:
        """One answer for each row, in any order."""


@dataclass(frozen=True)
class _Tally:
    load_seconds: float
    answer_seconds: float
    tokens: int
    measured: Metrics


class ModelDriver(Driver):
    def engine(self, config: Config) -> AbstractContextManager[Engine]:
        """Start one replica on the visible GPUs. Leaving the context ends all of its processes.

        An error on leaving it after the last answer is reported as a leak, and does not fail the attempt.
        """
        raise NotImplementedError

    def measure(self) -> Metrics:
        """Further metrics of one replica, once it has answered. The cell records the largest of each."""
        return {}

    def copies(self, config: Config) -> int:
        """How many times to call `engine`, each in its own process: 1 if it makes its own replicas."""
        return CellConfig(config).parallel.max_replicas

    def fetch_key(self, config: Config) -> str | None:
        cell = CellConfig(config)
        downloads = _downloads(cell)
        return repr(downloads) if downloads else None

    def fetch(self, config: Config) -> None:
        cell = CellConfig(config)
        for download in _downloads(cell):
            hub.fetch(download)

    def batches(self, config: Config) -> list[Batch]:
        """The workload, with the log-probabilities that `compare` needs."""
        cell = CellConfig(config)
        batches = load_batches(cell.workload)
        if cell.compare and cell.workload.task not in POOLING:
            top = cell.workload.checks.get("top_n") or TOP_N
            batches = [
                replace(b, sampling={**b.sampling, "logprobs": max(top, b.sampling.get("logprobs") or 0)})
                for b in batches
            ]
        return batches

    def run(self, config: Config) -> Metrics:
        cell = CellConfig(config)
        batches, out, labels = self.batches(config), outputs.begin(), labels_of(config)
        count = self.copies(config)

        @contextmanager
        def serve(replica: int, meet: replicas.Barrier) -> Iterator[_Tally]:
            began = time.monotonic()
            with self.engine(config) as engine:
                load_seconds = time.monotonic() - began
                meet("run")
                began, tokens = time.monotonic(), 0
                for batch in batches:
                    if share := tuple(row for row in batch.rows if (row.number - 1) % count == replica):
                        answers = [labelled(a, labels) for a in engine.answer(replace(batch, rows=share))]
                        outputs.append(out, answers, phase=batch.phase, replica=replica)
                        tokens += sum(tokens_of(answer, batch) for answer in answers)
                yield _Tally(load_seconds, time.monotonic() - began, tokens, self.measure())

        channel.send(channel.PhaseStarted("load"))
        tallies = replicas.run(serve, count, ranks=memory.ranks_per_replica(cell))
        seconds = max(tally.answer_seconds for tally in tallies)
        return {
            **{name: max(tally.measured[name] for tally in tallies) for name in tallies[0].measured},
            "load_seconds": round(max(tally.load_seconds for tally in tallies), 3),
            "tokens_per_second": round(sum(tally.tokens for tally in tallies) / seconds, 3),
        }


def _downloads(config: CellConfig) -> list[hub.Download]:
    return [*hub.list_downloads(config).values(), *adapters.list_downloads(config)]


def labels_of(config: Config) -> dict[str, str] | None:
    cell = CellConfig(config)
    return hub.model_config(cell).get("id2label") if cell.workload.task == "classify" else None


def labelled(answer: Answer, labels: dict[str, str] | None) -> Answer:
    if answer.text or not answer.probabilities:
        return answer
    likeliest = str(answer.probabilities.index(max(answer.probabilities)))
    return replace(answer, text=(labels or {}).get(likeliest, f"LABEL_{likeliest}"))


def tokens_of(answer: Answer, batch: Batch) -> int:
    """Those that were generated, or where none are, those that were read."""
    return answer.prompt_tokens or 0 if batch.task in POOLING else len(answer.token_ids)
