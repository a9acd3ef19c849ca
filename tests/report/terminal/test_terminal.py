import io
import os
import re
import subprocess
import sys
from pathlib import Path

import builders as b
import pytest
import sample_run
from hypothesis import given
from text_strategies import seeded, texts

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.report.terminal.reporter import TerminalReporter
from matrixrun.report.terminal.screen import plain_text
from matrixrun.report.terminal.summary import closing_lines
from matrixrun.results.run import Run

FOLDER = Path("reports/1")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class FakeTty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    for name in ("NO_COLOR", "BUILDKITE", "TTY_INTERACTIVE", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}.items():
        monkeypatch.setenv(name, value)


def summary_text(run, folder):
    return plain_text(closing_lines(run, folder)).lstrip("\n")


def terminal_output(all_events, stream=None, *, at=0.0, close=True):
    """Return what the terminal prints for these events, with one tick `at` seconds into the run."""
    stream, run, now = stream or io.StringIO(), Run(all_events[0]), [b.START]
    with TerminalReporter(run, FOLDER, stream, clock=lambda: now[0]) as terminal:
        for event in all_events:
            run.on_event(event)
            terminal(event)
        now[0] += at
        terminal.tick()
    if close:
        terminal.show_summary()
    stream.seek(0)
    return stream.read()


def test_a_run_with_every_verdict_matches_the_snapshot(tmp_path):
    assert (
        terminal_output(sample_run.make_events(tmp_path))
        == (Path(__file__).parent / "terminal.txt").read_text()
    )


def test_the_output_ends_with_the_summary_text(sample, tmp_path):
    assert terminal_output(sample_run.make_events(tmp_path)).endswith(f"\n\n{summary_text(sample, FOLDER)}\n")


@pytest.mark.parametrize(
    ("endings", "options", "word"),
    [
        (["passed"], {}, "OK"),
        (["failed"], {}, "FAILED"),
        (["passed"], {"ended": False}, "ABORTED"),
        ([], {}, "NOTHING RAN"),
    ],
)
def test_the_summary_shows_the_runs_outcome(endings, options, word):
    cell = b.cell()
    run_events = (
        b.attempt_events(cell, *endings) if endings else events.CellSkipped(cell=cell.key, reason="too large")
    )
    assert re.search(f"^{word}: 1 ", summary_text(b.run([cell], run_events, **options), FOLDER), re.MULTILINE)


def test_hundreds_of_similar_skips_and_failures_are_collapsed():
    cells = [b.cell({"vars.n": n}) for n in range(500)]
    output = terminal_output(
        b.make_events(cells, [events.CellSkipped(cell=cell.key, reason="needs a GPU") for cell in cells])
    )
    assert "... and 498 more\n          needs a GPU" in output and len(output.splitlines()) < 15
    closing = summary_text(b.run(cells, *(b.attempt_events(cell, "failed") for cell in cells)), FOLDER)
    assert closing.count("FAILED  IndexError") == 1 and "... and 495 more" in closing


def partly_finished_run():
    cells = [b.cell({"vars.n": n}) for n in range(3)]
    slots = [events.Slot(start=100 * n, end=100 * n + 100, node="node-1") for n in range(3)]
    return [
        b.started(cells, makespan=300),
        *(events.CellPlanned(cell=cell, slot=slot) for cell, slot in zip(cells, slots, strict=True)),
        *b.attempt_events(cells[0], b.attempt(seconds=200)),
        events.AttemptStarted(time=b.START, cell=cells[1].key, number=1, node="node-1", gpus=("0", "1")),
        events.PhaseReached(time=b.START, cell=cells[1].key, phase="load"),
    ]


@pytest.mark.parametrize("stream", [FakeTty, io.StringIO])
def test_progress_shows_running_cells_and_the_time_left(stream):
    output = COLOUR.sub("", terminal_output(partly_finished_run(), stream(), at=70, close=False))
    assert "1/3 done, 1 running, about 5m30s left: 1 passed" in output
    assert "load   1m10s  GPU 0,1  vars.n=1" in output


def test_plain_output_shows_progress_only_after_a_long_silence():
    assert "running" not in terminal_output(partly_finished_run(), at=5, close=False)


def test_colour_needs_a_tty_respects_no_color_and_changes_no_text(tmp_path, monkeypatch):
    all_events = sample_run.make_events(tmp_path)
    plain, coloured = terminal_output(all_events), terminal_output(all_events, FakeTty())
    assert "\x1b" not in plain and COLOUR.search(coloured)
    assert all(line in COLOUR.sub("", coloured) for line in plain.splitlines())
    monkeypatch.setenv("NO_COLOR", "1")
    assert not COLOUR.search(terminal_output(all_events, FakeTty()))


@pytest.mark.parametrize("stream", [FakeTty, io.StringIO])
@seeded
@given(texts())
def test_user_text_cannot_inject_control_codes_or_ci_commands(stream, text):
    red, skipped, running = (b.cell(id=f"{text}{n}[bold]", suite=text) for n in range(3))
    leaks = (Leak(kind="shm", detail=text),)
    failure = b.attempt(
        "failed", cause=b.cause(text, type=text, code=text), notes=(text,), leaks=leaks, log=text
    )
    run_events = [
        events.CellSkipped(cell=skipped.key, reason=text),
        *b.attempt_events(red, failure, failure),
        events.Noticed(time=b.START, text=text),
        events.AttemptStarted(time=b.START, cell=running.key, number=1, node=text, gpus=(text,)),
        events.PhaseReached(time=b.START, cell=running.key, phase=text),
    ]
    output = terminal_output(b.make_events([red, skipped, running], run_events), stream(), at=100)
    if stream is FakeTty:
        output = re.sub(r"\x1b\[(0m|[12]m|(1;)?3[1-6]m|\?25[hl]|2K|1A)|\r", "", output)
    assert "0[bold]" in output
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|##\[|^\s*::|^--- ", output, re.MULTILINE)


def test_an_ascii_stream_gets_escapes_and_a_command_that_still_works():
    cell = b.cell({"vars.n": "é"})
    output = terminal_output(
        b.make_events([cell], b.attempt_events(cell, "failed")), io.TextIOWrapper(io.BytesIO(), "ascii")
    )
    assert "FAILED  vars.n=\\xe9" in output
    assert output.count("""--cell "$(printf 'vars.n=\\303\\251')\"""") == 5


def test_a_closed_pipe_changes_neither_the_run_nor_its_exit_code_and_rich_is_not_loaded():
    script = """if True:
        import pathlib, sys, builders as b
        from matrixrun.report.terminal.reporter import TerminalReporter as Terminal
        with Terminal(b.run([b.cell()]), pathlib.Path(), sys.stdout) as terminal:
            terminal.show_summary()
        sys.exit("rich was loaded" if "rich" in sys.modules else 7)
    """
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "PYTHONPATH": str(Path(b.__file__).parent)}
    process = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE, env=env)
    os.close(writer)
    assert (process.returncode, process.stderr) == (7, b"")


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        ({"accuracy": 0.25, "tokens_per_second": 9}, "accuracy 0.25"),
        (
            {"requests_per_second": 1, "ttft_p50": 0.5, "tokens_per_second": 9},
            "ttft_p50 0.5 s, tokens_per_second 9",
        ),
        ({"tokens_per_second": 9}, ""),
    ],
)
def test_a_pass_shows_what_its_scorer_or_load_measured_without_a_gate(metrics, shown):
    cell = b.cell()
    text = terminal_output(b.make_events([cell], b.attempt_events(cell, b.attempt(metrics=metrics))))

    assert text.partition("[1/1]\n")[2].splitlines()[0].strip() == shown
