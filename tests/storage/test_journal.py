import json
import typing
from pathlib import Path

import builders as b
import pytest
import sample_run
from hypothesis import example, given
from hypothesis import strategies as st
from text_strategies import seeded, texts

from matrixrun.core import events
from matrixrun.core.errors import ConfigError, RunError
from matrixrun.storage.journal import Journal, read_run

NOTICE = events.Noticed(time=b.START, text="later")


def write_journal(folder, all_events):
    with Journal(folder) as journal:
        return b.replay(all_events, journal)


def read_lines(folder):
    return (folder / "events.jsonl").read_bytes().splitlines(keepends=True)


def write_lines(folder, lines):
    (folder / "events.jsonl").write_bytes(b"".join(lines))


def test_a_run_with_every_kind_of_event_reads_back_the_same(tmp_path):
    all_events = sample_run.make_events(tmp_path)
    assert {type(event) for event in all_events} == set(typing.get_args(events.Event))
    assert vars(write_journal(tmp_path, all_events)) == vars(read_run(tmp_path))
    assert len(read_lines(tmp_path)) == len(all_events)


def test_a_stored_format_1_journal_can_be_read():
    run = read_run(Path(__file__).parent / "stored/format-1")
    assert {r.cell.id: run.judgement(r).verdict for r in run.records.values()} == sample_run.VERDICTS
    patched = run.records["demo:vars.n=patched"].cell
    assert patched.config_with(["eager"])["engine"] == {"enforce_eager": True}
    assert patched.config["vars"] == {"n": "patched"}


# Surrogates are excluded, because JSON reads a high one followed by a low one as a single character.
words = texts(st.characters(exclude_categories=["Cs"]))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | words,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab") | words, inner, max_size=2)
    ),
    max_leaves=5,
)


@seeded
@given(st.lists(values, min_size=1, max_size=5))
@example([1, True, 1.0, [1], [True], 0.0, -0.0, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {}, [], None, "\ud800"])
@example([float("nan"), {"$float": "nan"}, {"$float": "inf"}, {"$$a": float("-inf")}])
def test_any_config_round_trips_with_its_types_and_key_order(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("run")
    cells = [b.cell({"vars.n": n}, set={"vars.value": value}) for n, value in enumerate(values)]
    write_journal(folder, b.make_events(cells))
    assert repr([record.cell for record in read_run(folder).records.values()]) == repr(cells)
    assert all(json.loads(line, parse_constant=pytest.fail)["format"] == 1 for line in read_lines(folder))


def test_metrics_keep_their_types(tmp_path):
    cell, metrics = (
        b.cell(),
        {"peak_memory": 2**30, "load_seconds": 2.0, "cached": True, "loss": float("nan")},
    )
    write_journal(tmp_path, b.make_events([cell], b.attempt_events(cell, b.attempt(metrics=metrics))))
    (attempt,) = read_run(tmp_path).records[cell.key].attempts
    assert repr(attempt.metrics) == repr(metrics)


def test_a_cell_is_stored_as_a_delta_from_the_previous_one(tmp_path):
    rules = (b.rule(reason="long " * 200),)
    cells = [
        b.cell({"vars.n": n}, set={"workload.data": ["row"] * 500}, rules=rules[: n % 2]) for n in range(9)
    ]
    run = write_journal(tmp_path, b.make_events(cells))
    assert max(map(len, read_lines(tmp_path)[2:])) < 200
    assert read_run(tmp_path).records == run.records


def test_a_journal_truncated_at_any_byte_can_be_read_and_appended_to(tmp_path):
    cell = b.cell()
    write_journal(tmp_path, b.make_events([cell], b.attempt_events(cell, "passed")))
    *earlier, last = read_lines(tmp_path)
    for size in range(len(last) + 1):
        complete = size >= len(last) - 1
        write_lines(tmp_path, [*earlier, last[:size]])
        assert (read_run(tmp_path).ended is not None) == complete
        with Journal(tmp_path) as journal:
            journal(NOTICE)
        assert read_lines(tmp_path)[:-1] == ([*earlier, last] if complete else earlier)
        assert read_run(tmp_path).notices == [NOTICE]


def test_a_file_saved_by_an_editor_reads_the_same(tmp_path):
    run = write_journal(tmp_path, sample_run.make_events(tmp_path))
    write_lines(tmp_path, [b"\xef\xbb\xbf", *(line[:-1] + b"\r\n" for line in read_lines(tmp_path)), b"\r\n"])
    assert vars(read_run(tmp_path)) == vars(run)


def test_unknown_events_and_fields_are_ignored_and_missing_fields_defaulted(tmp_path):
    write_journal(tmp_path, b.make_events([b.cell()]))
    added = b'{"format":1,"event":"Invented"}\n{"format":1,"event":"Noticed","time":1,"text":"x","new":[]}\n'
    write_lines(tmp_path, [*read_lines(tmp_path), added])
    assert read_run(tmp_path).notices == [events.Noticed(time=1, text="x", warning=True)]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"format":2,"event":"Noticed"}', "has format 2"),
        (b'{"format":1,"eve', "not a JSON object"),
        (b"\xff\x00", "not a JSON object"),
        (b"{}", "names no event"),
        (b'{"format":1,"event":"CellFinished"}', "missing required field `cell`"),
        (b'{"format":1,"event":"CellFinished","cell":"demo:other"}', "no earlier line defines 'demo:other'"),
        (b'{"format":1,"event":"CellFinished","cell":"demo:vars.n=1"}', "no attempt"),
        (b'{"format":1,"event":"RunEnded","time":"noon"}', r"Expected `float`, got `str` - at `\$.time`"),
        (b'{"format":1,"event":"RunEnded","time":1,"stop":"bored"}', r"'bored' - at `\$.stop`"),
    ],
)
def test_damage_in_the_middle_names_the_line(tmp_path, line, problem):
    write_journal(tmp_path, b.make_events([b.cell()]))
    *earlier, last = read_lines(tmp_path)
    write_lines(tmp_path, [*earlier, line + b"\n", last])
    with pytest.raises(ConfigError, match=rf"events\.jsonl:3: .*{problem}"):
        read_run(tmp_path)


def test_an_empty_file_holds_no_run(tmp_path):
    write_lines(tmp_path, [])
    with pytest.raises(ConfigError, match="holds no run"):
        read_run(tmp_path)


def test_a_failed_write_raises_once_and_is_retried_without_a_gap(tmp_path, file_size_limit):
    with Journal(tmp_path) as journal:
        b.replay(b.make_events([b.cell()], ended=False), journal)
        before = read_lines(tmp_path)
        with file_size_limit(sum(map(len, before)) + 10):
            with pytest.raises(RunError, match=r"cannot write .*events\.jsonl"):
                journal(NOTICE)
            journal(NOTICE)
        assert read_lines(tmp_path) == before
        journal(NOTICE)
    assert read_run(tmp_path).notices == [NOTICE] * 3


def test_the_error_for_a_full_disk_says_so(tmp_path):
    (tmp_path / "events.jsonl").symlink_to("/dev/full")
    with Journal(tmp_path) as journal, pytest.raises(RunError, match="the disk is full"):
        journal(NOTICE)
