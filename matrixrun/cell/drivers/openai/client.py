"""Sends one workload to a server that is ready, and measures it."""

import itertools
import json
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.cell import channel
from matrixrun.cell.drivers.openai import connection, pacing, prefix_cache, replies
from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.replies import InternalServerError, RequestRefused
from matrixrun.cell.drivers.openai.server import Server
from matrixrun.cell.measurements import Measurements, Timing
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.load import parse_load
from matrixrun.cell.workload.rows import POOLING, Batch, Row
from matrixrun.core.config import CellConfig

_CONCURRENCY_WITHOUT_LOAD = 64
_REQUEST_ERRORS = (RequestRefused, InternalServerError, OSError)


@dataclass(frozen=True)
class _Result:
    answers: list[Answer]
    tokens: int | None  # For throughput. None if the server did not say.
    timing: Timing


class Client:
    """The engine of a driver that has a server."""

    def __init__(self, server: Server, api: Api, config: CellConfig) -> None:
        self.server, self._api, self._config = server, api, config
        self._load = parse_load(config.workload, config.parallel.max_replicas)
        # A gate on the share of failed requests means that the cell expects some.
        self._counts_failures = bool(self._load and config.gates.get("error_rate"))
        # A server that the cell did not start may remember the prompts of any earlier attempt.
        self._salts = prefix_cache.Salts(
            str(server.workloads or "") if server.process else secrets.token_hex()
        )
        # This salt hides the prompts of the earlier cells on a shared engine, and no others.
        self._cell_salt = f"cell-{server.workloads}" if server.process and server.workloads else ""
        server.workloads += 1
        self._heartbeat = channel.Heartbeat()
        self._measured = Measurements(tokens=0)
        self._first_counters: dict[str, float] = {}
        self._notes: dict[str, str] = {}  # The first note of each kind.

    def begin(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._api.check_parameters(batch)
        if self._load and self._load.warmup:
            self._warm_up(batches[0], self._load.warmup, self._load.concurrency)
        self._first_counters = self.server.read_counters()

    def answer(self, batch: Batch) -> list[Answer]:
        load, measured, rows = self._load, self._measured, batch.rows
        salted = load and not load.keep_prefix_cache
        salts = [self._salts.next(row) if salted else "" for row in rows]
        arrivals = load.arrivals(len(rows)) if load else [0.0] * len(rows)
        concurrency = load.concurrency if load else _CONCURRENCY_WITHOUT_LOAD
        results, pace = self._send_all(batch, rows, salts, arrivals, concurrency)
        measured.seconds += pace.seconds
        for result in results:
            known = measured.tokens is not None and result.tokens is not None
            measured.tokens = (measured.tokens or 0) + (result.tokens or 0) if known else None
        if load:
            measured.timings += [result.timing for result in results]
            measured.failures += len(rows) - len(results)
            measured.lags += pace.lags
            if load.rate and pace.longest_wait:
                self._notes["held"] = (
                    f"workload.load.concurrency held requests back by up to {pace.longest_wait:.2f} s, so "
                    "they did not arrive at workload.load.rate. The latencies do not include that wait."
                )
        return [answer for result in results for answer in result.answers]

    def end(self, totals: Measurements) -> Measurements:
        self._measured.counters = self.server.counters_since(self._first_counters)
        if self._load and self._measured.tokens is None:
            self._notes["usage"] = "The server gave no usage, so TPOT and tokens a second are not measured."
        for note in self._notes.values():
            channel.note(note)
        return self._measured

    def _warm_up(self, batch: Batch, count: int, concurrency: int | None) -> None:
        rows = list(itertools.islice(itertools.cycle(batch.rows), count))
        salts = [self._salts.warmup(number) for number in range(count)]
        self._send_all(batch, rows, salts, [0.0] * count, concurrency, is_warmup=True)

    def _send_all(
        self,
        batch: Batch,
        rows: Sequence[Row],
        salts: Sequence[str],
        arrivals: Sequence[float],
        concurrency: int | None,
        *,
        is_warmup: bool = False,
    ) -> tuple[list[_Result], pacing.Pace]:
        results: list[_Result] = []
        errors: list[Exception] = []

        async def send(index: int) -> None:
            row = rows[index]
            try:
                results.append(await self._send(batch, row, self._build(batch, row, salts[index], is_warmup)))
            except _REQUEST_ERRORS as error:
                failure = connection.ServerDisconnectedError if isinstance(error, OSError) else type(error)
                named = failure(f"{'warm-up with ' if is_warmup else ''}row {row.number}: {error}")
                if not self._counts_failures:
                    raise named from None
                errors.append(named)

        try:
            pace = pacing.send_all(send, arrivals, concurrency, self.server.require_alive)
            if errors and not results and not is_warmup:
                raise errors[0]
        except _REQUEST_ERRORS:
            self.server.raise_if_dying()
            raise
        if errors and not is_warmup:
            self._notes.setdefault("failed", f"The first request that failed was {errors[0]}")
        return results, pace

    def _build(self, batch: Batch, row: Row, salt: str, is_warmup: bool) -> dict[str, Any]:
        sampling = dict(batch.sampling_for(row))
        if self._load and batch.task not in POOLING:
            # Random tokens could end an answer at once, and the load would then depend on the model.
            sampling = {**({"ignore_eos": True} if row.tokens else {}), **sampling, "stream": True}
        if (salt or self._cell_salt) and "cache_salt" in self._api.fields:
            sampling["cache_salt"] = sampling.get("cache_salt", "") + (salt or self._cell_salt)
        elif salt and (is_warmup or not (row.expected or self._config.compare)):
            row = prefix_cache.vary_start(row, salt)
        elif salt:
            self._notes["cache"] = (
                "The prefix cache may have answered repeated prompts: the server takes no cache_salt, and "
                "the prompts were not varied because their answers are judged."
            )
        elif self._cell_salt:
            self._notes["cache"] = (
                "The prefix cache may have answered prompts of the earlier cells on this engine: the server "
                "takes no cache_salt."
            )
        return self._api.build_request(row, {k: v for k, v in sampling.items() if v is not None})

    async def _send(self, batch: Batch, row: Row, body: dict[str, Any]) -> _Result:
        stream = replies.Stream(self._heartbeat.beat) if body.get("stream") else None
        reply = await connection.request(
            self.server.address,
            self._api.path,
            json.dumps(body).encode(),
            stream.receive if stream else None,
        )
        if reply.status != 200:
            error_type = RequestRefused if reply.status < 500 else InternalServerError
            raise error_type(f"HTTP {reply.status}: {replies.error_message(reply.body)}")
        self._heartbeat.beat()
        if stream:
            stream.finish(reply.ended)
        events = stream.events if stream else [replies.parse_event(reply.body, "in the reply")]
        try:
            answers = replies.parse_answers(batch.task, row.number, events)
            tokens = replies.read_usage(
                events, f"{'prompt' if batch.task in POOLING else 'completion'}_tokens"
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InternalServerError(f"the reply is not in OpenAI's format ({error!r})") from None
        tokens = tokens if tokens is not None else sum(len(answer.token_ids) for answer in answers) or None
        if body.get("ignore_eos") and any(answer.finish_reason == "stop" for answer in answers):
            self._notes["eos"] = "Answers stopped before max_tokens although ignore_eos was sent."
        if not stream:
            return _Result(answers, tokens, Timing(latency=reply.ended - reply.sent))
        return _Result(answers, tokens, _stream_timing(stream, reply.sent, tokens and tokens / len(answers)))


def _stream_timing(stream: replies.Stream, sent: float, tokens: float | None) -> Timing:
    last = stream.last_choice_time
    first = stream.token_times[0] if stream.token_times else last
    return Timing(
        latency=last - sent,
        ttft=first - sent,
        gaps=array("f", [later - earlier for earlier, later in itertools.pairwise(stream.token_times)]),
        tpot=(last - first) / (tokens - 1) if tokens and tokens > 1 else None,
    )
