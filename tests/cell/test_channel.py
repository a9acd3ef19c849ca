"""The encoding of a cell's messages to its supervisor."""

import pytest

from matrixrun.cell import channel, json_lines
from matrixrun.core.cause import Cause


def test_each_message_is_one_line_and_decodes_to_what_was_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIXRUN_CHANNEL", str(tmp_path / "channel"))
    cause = Cause(type="OSError", message="two\nlines and a lone \udcff", kind="bug")
    messages = [
        channel.PhaseStarted("load"),
        channel.Progress(3),
        channel.LeakFound("shutdown", "it raised"),
        channel.Result(metrics={"rate": float("inf")}, cause=cause, import_path=["/a"]),
    ]
    for message in messages:
        channel.send(message)
    assert [channel.decode(line) for line in (tmp_path / "channel").read_bytes().splitlines()] == messages


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"\xff",
        b"[1]",
        b'{"phase": "run"}',
        json_lines.encode(Cause(type="OSError", message="", kind="bug")),
        json_lines.encode(channel.Progress(1)).replace(b"Progress", b"Unknown"),
        json_lines.encode(channel.Progress(1)).replace(b"steps", b"unknown"),
        pytest.param(b"[" * 100_000, id="deeply nested"),
        *map(
            json_lines.encode,
            [
                channel.PhaseStarted(None),
                channel.LeakFound("shm", ["a"]),
                channel.Result(metrics=[1]),
                channel.Result(metrics={"rate": "fast"}),
                channel.Result(metrics={"rate": 10**309}),
                channel.Result(skipped=1),
                channel.Result(cause="text"),
                channel.Result(cause=channel.Progress(1)),
                channel.Result(cause=Cause(type="OSError", message="", kind="bug", line="3")),
                channel.Result(import_path="/a"),
            ],
        ),
    ],
)
def test_a_line_that_is_no_message_raises_value_error(line):
    with pytest.raises(ValueError):
        channel.decode(line)
