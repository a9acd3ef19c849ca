"""Tests what the reports say has changed since a red cell last passed."""

import json
import shlex

import builders as b
import pytest

from matrixrun.core import events
from matrixrun.core.environment import Checkout, Environment
from matrixrun.core.machine import Facts
from matrixrun.report.changes import bisect_commands
from matrixrun.report.terminal.summary import closing_lines
from matrixrun.report.trends import trend_events
from matrixrun.report.writer import write_reports
from matrixrun.storage.history.store import load_history, record_run

OLD, NEW = "a" * 40, "b" * 40
PACKAGES = {"python": "3.11.9", "vllm": "0.32.0", "regex": "1.0", "tqdm": "4.0"}


def environment(checkouts=None, **packages):
    return Environment(
        packages={k: v for k, v in {**PACKAGES, **packages}.items() if v}, checkouts=checkouts or {}
    )


def run_in(history, day, ending, found, cells=1):
    planned = [b.cell({"vars.n": number}) for number in range(cells)]
    main = {"vllm": (found.packages if found else PACKAGES)["vllm"]}
    attempt = b.attempt(ending, facts=Facts(versions=main))
    later = [events.EnvironmentListed(id="e", environment=found)] if found else []
    for cell in planned:
        later += [
            events.AttemptStarted(time=0, cell=cell.key, number=1, node="n", environment=found and "e"),
            events.AttemptEnded(cell=cell.key, attempt=attempt),
            events.CellFinished(cell=cell.key),
        ]
    run = b.run(planned, *later, time=b.START + day * 86400)
    assert record_run(history, run, f"day-{day}") is None
    for event in trend_events(run, history):
        run.on_event(event)
    return run


def changes(tmp_path, before, after):
    run_in(tmp_path / "history.json", 0, "passed", before)
    run = run_in(tmp_path / "history.json", 1, "failed", after)
    (record,) = run.records.values()
    options = [
        " ".join(shlex.split(command)).partition("n=0 ")[2] for command in bisect_commands(run, record)
    ]
    return record.changes.text.partition("): ")[2], options


@pytest.mark.parametrize(
    ("before", "after", "text", "options"),
    [
        (environment(), environment(), "no package and no commit", []),
        (
            environment(),
            environment(regex="2.0"),
            "regex 1.0 -> 2.0",
            ["--package regex --good 1.0 --bad 2.0"],
        ),
        (
            environment(),
            environment(regex="2.0", tqdm=None, rich="1", python="3.12.0"),
            "python 3.11.9 -> 3.12.0, regex 1.0 -> 2.0, rich absent -> 1, tqdm 4.0 -> absent",
            ["--good regex==1.0,tqdm==4.0 --bad regex==2.0"],
        ),
        (
            environment(dict.fromkeys((".", "own"), Checkout(commit=OLD, folder="/w"))),
            environment(dict.fromkeys((".", "own"), Checkout(commit=NEW, folder="/w"))),
            "the working folder aaaaaaaaaa -> bbbbbbbbbb",
            ["--good aaaaaaaaaaaa --bad bbbbbbbbbbbb"],
        ),
        (
            environment({"vllm": Checkout(commit=OLD, folder="/src/vllm")}),
            environment({"vllm": Checkout(commit=NEW, folder="/src/vllm")}, vllm="0.33.dev1"),
            "vllm aaaaaaaaaa -> bbbbbbbbbb",
            ["--repo /src/vllm --good aaaaaaaaaaaa --bad bbbbbbbbbbbb"],
        ),
        (
            environment({".": Checkout(commit=OLD, folder="/w")}),
            environment({".": Checkout(commit=OLD, folder="/w", modified=True)}),
            "the working folder aaaaaaaaaa -> aaaaaaaaaa with uncommitted changes",
            [],
        ),
        (None, environment(regex="2.0"), "none of the main packages", []),
        (
            None,
            environment(vllm="0.33.0"),
            "vllm 0.32.0 -> 0.33.0",
            ["--package vllm --good 0.32.0 --bad 0.33.0"],
        ),
    ],
)
def test_each_change_is_named_and_gets_the_search_that_can_find_it(tmp_path, before, after, text, options):
    assert changes(tmp_path, before, after) == (text, options)


def test_the_terminal_the_summary_junit_and_results_have_the_change_and_the_command(tmp_path):
    run_in(tmp_path / "history.json", 0, "passed", environment())
    run = run_in(tmp_path / "history.json", 1, "failed", environment(regex="2.0"))
    write_reports(run, tmp_path)
    terminal = "\n".join("".join(text for text, _ in line) for line in closing_lines(run, tmp_path))
    for text in (
        terminal,
        *((tmp_path / name).read_text() for name in ("summary.md", "junit.xml", "results.json")),
    ):
        assert "since it passed in run day-0" in text and "regex 1.0 -" in text
        assert "matrixrun bisect " in text and " --cell vars.n=0 --package regex --good 1.0 --bad 2.0" in text


def test_a_cell_that_has_never_passed_has_no_changes(tmp_path):
    run_in(tmp_path / "history.json", 0, "failed", environment())
    run = run_in(tmp_path / "history.json", 1, "failed", environment(regex="2.0"))
    assert [record.changes for record in run.records.values()] == [None]


def test_the_packages_are_stored_once_for_all_cells_and_commits(tmp_path):
    path = tmp_path / "history.json"
    for day, commit in enumerate((OLD, NEW)):
        found = environment({".": Checkout(commit=commit)})
        run = run_in(path, day, ["passed", "failed"][day], found, cells=20)
    write_reports(run, tmp_path)
    assert path.read_text().count("tqdm") == (tmp_path / "results.json").read_text().count("tqdm") == 1
    assert len({id(record.changes) for record in run.records.values()}) == 1
    assert {cell.outcomes[-1].environment == found for cell in load_history(path).cells.values()} == {True}
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["environments"][results["cells"][0]["attempts"][0]["environment"]]["packages"] == PACKAGES
