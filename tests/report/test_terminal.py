import io
import os
import re
import subprocess
import sys
from pathlib import Path

import builders as b
import pytest
import sample_run
from any_text import seeded, texts
from hypothesis import given

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.judge.run import Run
from matrixrun.report.terminal import Terminal, summary

FOLDER = Path("reports/1")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    for name in ("NO_COLOR", "BUILDKITE", "TTY_INTERACTIVE", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}.items():
        monkeypatch.setenv(name, value)


def watch(story, stream=None, *, at=0.0, close=True):
    """What is shown of these events, with one tick `at` seconds into the run."""
    stream, run, now = stream or io.StringIO(), Run(story[0]), [b.START]
    with Terminal(run, FOLDER, stream, clock=lambda: now[0]) as terminal:
        for event in story:
            run.hear(event)
            terminal(event)
        now[0] += at
        terminal.tick()
    if close:
        terminal.show_summary()
    stream.seek(0)
    return stream.read()


def test_what_a_run_with_every_verdict_looks_like(tmp_path):
    assert watch(sample_run.story(tmp_path)) == (Path(__file__).parent / "terminal.txt").read_text()


def test_the_summary_as_text_is_what_the_terminal_ends_with(sample, tmp_path):
    assert watch(sample_run.story(tmp_path)).endswith(f"\n\n{summary(sample, FOLDER)}\n")


@pytest.mark.parametrize(
    ("endings", "options", "word"),
    [
        (["passed"], {}, "OK"),
        (["failed"], {}, "FAILED"),
        (["passed"], {"ended": False}, "ABORTED"),
        ([], {}, "NOTHING RAN"),
    ],
)
def test_the_summary_says_how_the_run_went(endings, options, word):
    cell = b.cell()
    happened = b.tried(cell, *endings) if endings else events.CellSkipped(cell=cell.key, reason="too large")
    assert re.search(f"^{word}: 1 ", summary(b.run([cell], happened, **options), FOLDER), re.MULTILINE)


def test_hundreds_of_skips_and_failures_of_one_kind_are_folded():
    cells = [b.cell({"vars.n": n}) for n in range(500)]
    shown = watch(b.story(cells, [events.CellSkipped(cell=c.key, reason="needs a GPU") for c in cells]))
    assert "... and 498 more\n          needs a GPU" in shown and len(shown.splitlines()) < 15
    closing = summary(b.run(cells, *(b.tried(cell, "failed") for cell in cells)), FOLDER)
    assert closing.count("FAILED  IndexError") == 1 and "... and 495 more" in closing


def half_way():
    cells = [b.cell({"vars.n": n}) for n in range(3)]
    slots = [events.Slot(start=100 * n, end=100 * n + 100, node="node-1") for n in range(3)]
    return [
        b.started(cells, makespan=300),
        *(events.CellPlanned(cell=cell, slot=slot) for cell, slot in zip(cells, slots, strict=True)),
        *b.tried(cells[0], b.attempt(seconds=200)),
        events.AttemptStarted(time=b.START, cell=cells[1].key, number=1, node="node-1", gpus=("0", "1")),
        events.PhaseReached(time=b.START, cell=cells[1].key, phase="load"),
    ]


@pytest.mark.parametrize("stream", [Tty, io.StringIO])
def test_progress_shows_what_runs_and_the_time_left_at_the_pace_so_far(stream):
    shown = COLOUR.sub("", watch(half_way(), stream(), at=70, close=False))
    assert "1/3 done, 1 running, about 5m30s left: 1 passed" in shown
    assert "load   1m10s  GPU 0,1  vars.n=1" in shown


def test_plain_output_shows_progress_only_after_a_long_silence():
    assert "running" not in watch(half_way(), at=5, close=False)


def test_colour_is_for_terminals_that_want_it_and_adds_no_meaning(tmp_path, monkeypatch):
    story = sample_run.story(tmp_path)
    plain, coloured = watch(story), watch(story, Tty())
    assert "\x1b" not in plain and COLOUR.search(coloured)
    assert all(line in COLOUR.sub("", coloured) for line in plain.splitlines())
    monkeypatch.setenv("NO_COLOR", "1")
    assert not COLOUR.search(watch(story, Tty()))


@pytest.mark.parametrize("stream", [Tty, io.StringIO])
@seeded
@given(texts())
def test_users_text_stays_text(stream, text):
    red, skipped, running = (b.cell(id=f"{text}{n}[bold]", suite=text) for n in range(3))
    leaks = (Leak(kind="shm", detail=text),)
    failure = b.attempt(
        "failed", cause=b.cause(text, type=text, code=text), notes=(text,), leaks=leaks, log=text
    )
    happened = [
        events.CellSkipped(cell=skipped.key, reason=text),
        *b.tried(red, failure, failure),
        events.Noticed(time=b.START, text=text),
        events.AttemptStarted(time=b.START, cell=running.key, number=1, node=text, gpus=(text,)),
        events.PhaseReached(time=b.START, cell=running.key, phase=text),
    ]
    shown = watch(b.story([red, skipped, running], happened), stream(), at=100)
    if stream is Tty:
        shown = re.sub(r"\x1b\[(0m|[12]m|(1;)?3[1-6]m|\?25[hl]|2K|1A)|\r", "", shown)
    assert "0[bold]" in shown
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|##\[|^\s*::|^--- ", shown, re.MULTILINE)


def test_an_ascii_stream_gets_escapes_and_a_command_that_still_works():
    cell = b.cell({"vars.n": "é"})
    shown = watch(b.story([cell], b.tried(cell, "failed")), io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert "FAILED  vars.n=\\xe9" in shown
    assert shown.count("""--cell "$(printf 'vars.n=\\303\\251')\"""") == 3


def test_a_closed_pipe_changes_neither_the_run_nor_its_exit_code_and_rich_is_not_loaded():
    script = """if True:
        import pathlib, sys, builders as b
        from matrixrun.report.terminal import Terminal
        with Terminal(b.run([b.cell()]), pathlib.Path(), sys.stdout) as terminal:
            terminal.show_summary()
        sys.exit("rich was loaded" if "rich" in sys.modules else 7)
    """
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "PYTHONPATH": str(Path(b.__file__).parent)}
    done = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE, env=env)
    os.close(writer)
    assert (done.returncode, done.stderr) == (7, b"")
