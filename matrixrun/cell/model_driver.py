"""What all drivers of a model share: rows in, replicas, answers out, metrics."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from matrixrun.cell import channel, hub, outputs, replicas
from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.cell.outputs import Answer
from matrixrun.cell.rows import Batch, batches_of

TOP_LOGPROBS = 5


class Engine(Protocol):
    def answer(self, batch: Batch) -> list[Answer]:
        """One answer for each row, in any order."""


@dataclass(frozen=True)
class _Tally:
    load_seconds: float
    answer_seconds: float
    tokens: int


class ModelDriver(Driver):
    def engine(self, config: Config) -> AbstractContextManager[Engine]:
        """Start one replica on the visible GPUs. Leaving the context ends all of its processes."""
        raise NotImplementedError

    def copies(self, config: Config) -> int:
        """How many times to call `engine`, each in its own process: 1 if it makes its own replicas."""
        wanted = config["parallel"]["replicas"]
        return int(wanted["max"] if isinstance(wanted, dict) else wanted)

    def fetch_key(self, config: Config) -> str | None:
        downloads = hub.downloads_of(config)
        return repr(list(downloads.values())) if downloads else None

    def fetch(self, config: Config) -> None:
        for download in hub.downloads_of(config).values():
            hub.fetch(download)

    def run(self, config: Config) -> Metrics:
        batches = batches_of(config["workload"])
        if config["compare"]:
            batches = [replace(b, sampling={"logprobs": TOP_LOGPROBS, **b.sampling}) for b in batches]
        out = Path(os.environ["MATRIXRUN_OUT"])
        out.mkdir(parents=True, exist_ok=True)
        (out / outputs.FILE).write_bytes(b"")
        count = self.copies(config)

        def serve(replica: int, meet: Callable[[str], None]) -> _Tally:
            began = time.monotonic()
            with self.engine(config) as engine:
                load_seconds = time.monotonic() - began
                meet("run")
                began, tokens = time.monotonic(), 0
                for batch in batches:
                    if share := tuple(row for row in batch.rows if (row.number - 1) % count == replica):
                        answers = engine.answer(replace(batch, rows=share))
                        outputs.append(out, answers, phase=batch.phase, replica=replica)
                        tokens += sum(len(answer.token_ids) for answer in answers)
                answer_seconds = time.monotonic() - began
                meet("shutdown")
            return _Tally(load_seconds, answer_seconds, tokens)

        channel.send(phase="load")
        tallies = replicas.run(serve, count, ranks=config["parallel"]["tp"] * config["parallel"]["pp"])
        seconds = max(tally.answer_seconds for tally in tallies)
        return {
            "load_seconds": round(max(tally.load_seconds for tally in tallies), 3),
            "tokens_per_second": round(sum(tally.tokens for tally in tallies) / seconds, 3),
        }
