"""The client against a stub server in this process."""

import asyncio
import gc
import itertools
import json

import pytest
import stub_server
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixrun.cell import channel, measurements
from matrixrun.cell.drivers.openai import connection, replies
from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.client import Client, _stream_timing
from matrixrun.cell.drivers.openai.server import Server
from matrixrun.cell.measurements import Measurements
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig


@pytest.fixture
def notes(monkeypatch):
    sent = []
    monkeypatch.setattr(channel, "note", sent.append)
    return sent


def send(stub, gates=None, **workload):
    config = CellConfig({"workload": {"data": ["one two three"], **workload}, "gates": gates or {}})
    server, batches = Server(connection.Address(stub.url)), load_batches(config.workload)
    client = Client(server, Api(server, config.workload.task, "m"), config)
    client.begin(batches)
    answers = [answer for batch in batches for answer in client.answer(batch)]
    return answers, measurements.to_metrics([client.end(Measurements())])


def test_as_many_requests_are_in_flight_as_the_concurrency_and_no_more():
    with stub_server.running(together=3) as stub:
        answers, metrics = send(stub, rows=9, load={"concurrency": 3})
    assert (len(stub.requests), len(answers), stub.most_in_flight) == (3 + 9, 9, 3)
    assert (metrics["error_rate"], metrics["prefix_cache_hits"]) == (0, 2 * 9)
    assert metrics["tokens_per_second"] == pytest.approx(4 * metrics["requests_per_second"], rel=1e-3)


def test_the_first_token_is_not_the_event_with_only_the_role():
    with stub_server.running(ttft=0.05) as stub:
        _, metrics = send(stub, task="chat", load={"concurrency": 1, "warmup": 0})
    assert 0.05 <= metrics["ttft_p50"] <= metrics["latency_p50"]


def test_a_rate_spreads_the_requests_and_says_when_the_concurrency_held_them_back(notes):
    with stub_server.running() as stub:
        _, metrics = send(stub, rows=10, load={"rate": 50, "warmup": 0})
    assert metrics["requests_per_second"] <= 50
    assert not any(notes)
    with stub_server.running(ttft=0.05) as stub:
        send(stub, rows=4, load={"rate": 1000, "concurrency": 1, "warmup": 0})
    assert "held requests back" in "".join(notes)


def test_the_timings_of_a_stream_follow_their_definitions():
    stream = replies.Stream(lambda: None)
    for now, event in [
        (10.1, {"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
        (10.5, {"choices": [{"delta": {"reasoning": "a"}}]}),
        (11.0, {"choices": [{"delta": {"content": "b c d"}}]}),
        (11.5, {"choices": [{"delta": {"content": "e"}}]}),
        (19.0, {"choices": [], "usage": {"completion_tokens": 5}}),
    ]:
        stream.receive(f": comment\ndata: {json.dumps(event)}\n\n".encode(), now)
    timing = _stream_timing(stream, 10.0, replies.read_usage(stream.events, "completion_tokens"))
    assert (timing.ttft, timing.latency, timing.tpot, list(timing.gaps)) == (0.5, 1.5, 0.25, [0.5, 0.5])


@pytest.mark.parametrize("data", ["one two three", {"tokens": list(range(100, 200))}])
def test_no_prompt_starts_as_an_earlier_one_did(data):
    with stub_server.running() as stub:
        for _ in range(2):
            send(stub, data=[data], rows=2, phases=[{"repeat": 2}], load={"concurrency": 1})
    starts = [str(request["prompt"][:9]) for request in stub.requests]
    assert len(set(starts)) == len(starts) == 2 * (1 + 4)
    if isinstance(data, dict):
        assert all(request["ignore_eos"] and len(request["prompt"]) == 100 for request in stub.requests)


def test_a_server_that_takes_a_salt_gets_the_prompts_unchanged_and_can_share_their_starts():
    with stub_server.running(fields=["cache_salt"]) as stub:
        send(stub, data=["a b", "a c"], rows=4, load={"concurrency": 1})
    assert [request["prompt"] for request in stub.requests] == ["a b", "a b", "a c", "a b", "a c"]
    warmup, first, second, third, fourth = (request["cache_salt"] for request in stub.requests)
    assert warmup != first == second != third == fourth != warmup


@pytest.mark.parametrize("keep", [False, True])
def test_a_prompt_is_not_varied_if_its_answer_is_judged_or_the_cache_is_wanted(notes, keep):
    row = {"prompt": "a b"} if keep else {"prompt": "a b", "expected": "b"}
    with stub_server.running() as stub:
        send(stub, data=[row], load={"concurrency": 1, "keep_prefix_cache": keep})
    assert [request["prompt"] == "a b" for request in stub.requests] == [False, True]
    assert ("prefix cache may have answered" in "".join(notes)) != keep


def test_a_server_without_a_schema_gets_only_standard_fields():
    structure = {"structured_outputs": {"json": {"type": "object"}}}
    with stub_server.running() as stub:
        send(stub, task="chat", sampling=structure)
    (request,) = stub.requests
    assert request.keys() == {"model", "messages", "temperature", "max_tokens", "response_format"}
    assert request["response_format"]["json_schema"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(
    ("word", "problem"),
    [("refuse", "HTTP 400: the prompt is too long"), ("break", "it broke"), ("cut", "middle of its reply")],
)
def test_a_failed_request_ends_the_workload_unless_the_error_rate_is_gated(notes, word, problem):
    workload = {"data": ["a", f"b {word}", "c", "d"], "load": {"concurrency": 1, "warmup": 0}}
    with stub_server.running() as stub:
        with pytest.raises(Exception, match=f"row 2: .*{problem}"):
            send(stub, **workload)
        assert len(stub.requests) == 2
        answers, metrics = send(stub, gates={"error_rate": {"max": 0.5}}, **workload)
    assert ([answer.row for answer in answers], metrics["error_rate"]) == ([1, 3, 4], 0.25)
    assert problem in "".join(notes)


def test_the_pieces_of_several_choices_and_tool_calls_are_joined():
    def call(index, **function):
        return {
            "index": 1,
            "delta": {"content": None, "tool_calls": [{"index": index, "function": function}]},
        }

    choices = [call(0, name="f"), call(1, name="g", arguments="{}"), {"index": 0, "delta": {"content": "hi"}}]
    choices += [call(0, arguments='{"a"'), call(0, arguments=": 1}")]
    events = [{"choices": [choice]} for choice in choices]
    events[0]["prompt_logprobs"] = [None, {"7": {"logprob": -2.0}, "8": {"logprob": -1.0}}]
    first, second = replies.parse_answers("chat", 1, events)
    assert (first.text, first.tool_calls, first.prompt_logprobs) == ("hi", [], [None, -2.0])
    assert (second.index, second.describe()) == (1, 'f({"a": 1}) g({})')


@pytest.mark.parametrize(
    "reply",
    [
        b"Transfer-Encoding: chunked\r\n\r\n4\r\nab\r\n\r\n2;x=y\r\n\r\n\r\n1\r\nc\r\n0\r\n\r\n",
        b"content-length: 7\r\n\r\nab\r\n\r\nc",
        b"Server: old\r\n\r\nab\r\n\r\nc",
    ],
)
@settings(max_examples=50, derandomize=True, deadline=None)
@given(cuts=st.sets(st.integers(1, 80), max_size=30))
def test_a_reply_reads_the_same_however_it_is_cut_into_packets(reply, cuts):
    async def read():
        reader = connection._ReplyReader(asyncio.get_running_loop().create_future(), None)
        for start, end in itertools.pairwise([0, *sorted(cuts), None]):
            reader.data_received((b"HTTP/1.1 200 OK\r\n" + reply)[start:end])
        assert reader.ended.done() != reply.startswith(b"Server")
        reader.connection_lost(None)
        await reader.ended
        return b"".join(reader.parts)

    assert asyncio.run(read()) == b"ab\r\n\r\nc"


def test_a_request_that_is_cancelled_at_any_step_logs_no_error(caplog):
    async def cancel_after(steps):
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
            address = connection.Address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            task = asyncio.create_task(connection.request(address, "/"))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    for steps in range(12):
        asyncio.run(cancel_after(steps))
    gc.collect()

    assert [message for message in caplog.messages if "ServerDisconnectedError" in message] == []
