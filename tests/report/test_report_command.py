"""Tests of `matrixrun report` on stored runs: rebuilding, merging, comparing, and trends."""

import json
import shutil
from pathlib import Path

import builders as b
import pytest
import sample_run
import yaml

from matrixrun.cli.main import main
from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings
from matrixrun.report.trends import trend_events
from matrixrun.storage.history.store import record_run
from matrixrun.storage.journal import Journal

HISTORY = Path("reports/history.json")
DAY = 86_400


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return lambda *words: (main(["report", *words]), "".join(capsys.readouterr()))


def store_run(name, attempts_by_value, shard=None, vllm="0.31.0", **options):
    """Store a run. `attempts_by_value` maps each value of vars.n to an ending or a list of attempts."""
    folder, run_events = Path(name), []
    cells = [b.cell({"vars.n": n, "parallel.tp": 2}) for n in attempts_by_value]
    for cell, spec in zip(cells, attempts_by_value.values(), strict=True):
        (folder / cell.folder).mkdir(parents=True)
        (folder / (log := f"{cell.folder}/attempt-1.log")).write_text(f"the log of {cell.id}")
        attempts = (
            [b.attempt(spec, log=log, facts=Facts(versions={"vllm": vllm}))]
            if isinstance(spec, str)
            else spec
        )
        run_events.append(b.attempt_events(cell, *attempts))
    defaults = {"arguments": ("suite=demo", *[f"shard={shard}"] * bool(shard))}
    all_events = b.make_events(
        cells, *run_events, settings=Settings(device="cpu", shard=shard), **{**defaults, **options}
    )
    with Journal(folder) as journal:
        return b.replay(all_events, journal)


def read_results(name):
    return json.loads(Path(name, "results.json").read_text())


def test_all_reports_of_the_stored_format_are_rebuilt(report):
    shutil.copytree(Path(__file__).parents[1] / "storage/stored/format-1", "old")
    code, output = report("old")

    assert code == 0 and "ABORTED: 3 failed" in output
    assert {cell["id"]: cell["verdict"] for cell in read_results("old")["cells"]} == sample_run.VERDICTS
    assert all(
        "IndexError" in Path("old", name).read_text() for name in ("junit.xml", "summary.md", "report.html")
    )


def test_shards_merge_into_one_run_with_their_logs_and_its_exit_code(report):
    store_run("a", {1: "passed", 2: "passed"}, "1/2")
    store_run("b", {3: "failed"}, "2/2", time=b.START + 5)
    Path("private").write_text("not of the run")
    Path("b/cells/link").symlink_to(Path("private").resolve())
    code, output = report("b", "a", "--into", "all")
    merged = read_results("all")

    assert (code, merged["cut_short"]) == (1, None)
    assert [cell["verdict"] for cell in merged["cells"]] == ["passed", "passed", "failed"]
    assert "fails exactly when vars.n>=3" in output, "explained by the cells of all shards"
    assert merged["cells"][2]["rerun"] == "matrixrun suite=demo --cell parallel.tp=2,vars.n=3"
    for cell in merged["cells"]:
        assert Path("all", cell["attempts"][0]["log"]).read_text() == f"the log of {cell['id']}"
    assert not Path("all/cells/link").exists()
    assert report("all")[0] == 0 and read_results("all") == merged


@pytest.mark.parametrize(
    ("count", "second", "code", "why"),
    [
        (2, {}, 0, None),
        (3, {}, 1, "a shard is missing: 3/3"),
        (2, {"ended": False}, 1, "the run did not reach its end"),
        (2, {"stop": "terminated"}, 143, "the run was terminated"),
    ],
)
def test_a_merged_run_is_green_only_if_every_shard_is_complete(report, count, second, code, why):
    store_run("a", {1: "passed"}, f"1/{count}")
    store_run("b", {2: "passed"}, f"2/{count}", **second)

    assert report("a", "b")[0] == code
    assert read_results("reports/latest")["cut_short"] == why
    assert ('type="aborted"' in Path("reports/latest/junit.xml").read_text()) == bool(why)


@pytest.mark.parametrize(
    ("second", "words", "problem"),
    [
        ({"shard": "1/2"}, "a b", "this is shard 1/2, and so is a"),
        ({"shard": "2/3"}, "a b", "its number of shards is 3, not 2"),
        ({"arguments": ("suite=other",)}, "a b", "its command is matrixrun suite=other"),
        ({"attempts_by_value": {1: "passed"}}, "a b", "vars.n=1 is also in a"),
        ({}, "a b ./a", "given twice"),
        ({}, "a gone", "gone: there is no such folder"),
        ({}, "a b --into a/all", "inside a shard's folder"),
        ({}, "--into all", "nothing to merge"),
    ],
)
def test_mismatched_shards_are_refused_before_anything_is_written(report, second, words, problem):
    store_run("a", {1: "passed"}, "1/2")
    store_run("b", **{"attempts_by_value": {2: "passed"}, "shard": "2/2", **second})
    before = sorted(Path().rglob("*"))
    code, output = report(*words.split())

    assert code == 2 and problem in output
    assert sorted(Path().rglob("*")) == before


def test_compare_lists_newly_red_fixed_and_slower_cells_and_version_changes(report):
    def attempts_taking(*seconds):
        return [b.attempt("failed", seconds=duration) for duration in seconds[:-1]] + [
            b.attempt(seconds=seconds[-1])
        ]

    same = {"same": "passed", "red": "failed"}
    earlier = {
        "broke": "passed",
        "fixed": "failed",
        "gone": "passed",
        "slow": attempts_taking(10),
        "brief": attempts_taking(0.1),
    }
    later = {
        "broke": "timeout",
        "fixed": "passed",
        "new": "failed",
        "slow": attempts_taking(25),
        "brief": attempts_taking(0.5),
    }
    store_run("then", {**same, **earlier, "retried": attempts_taking(10)})
    store_run("now", {**same, **later, "retried": attempts_taking(50, 10)}, vllm="0.32.0")
    code, output = report("now", "--compare", "then")

    assert code == 0
    assert output.replace("parallel.tp=2,vars.n=", "").split("\n\n") == [
        "2 newly red, 1 fixed, 1 slower; the runs share 7 cells.",
        "Newly red (2)\n"
        "  broke: passed -> timeout: Timeout: no output for 600s\n"
        "  new: new -> failed: IndexError: list index out of range",
        "Fixed (1)\n  fixed: failed -> passed: IndexError: list index out of range",
        "Still red (1)\n  red: failed -> failed: IndexError: list index out of range",
        "Slower (1)\n  slow: 10s -> 25s (2.5 times)",
        "Only in the earlier run (1)\n  gone: passed",
        "Package versions that changed (1)\n  vllm 0.31.0 -> 0.32.0, in 4 cells\n",
    ]


def store_nightly_runs(*runs):
    """Store the runs as night-0, night-1 and so on, with vLLM upgraded before the third."""
    for night, endings in enumerate(runs):
        run = store_run(f"night-{night}", endings, vllm=f"0.{31 + (night > 1)}.0", time=b.START + night * DAY)
        assert record_run(HISTORY, run, f"night-{night}") is None
    return run


def parse_draft_rule(output):
    (rule,) = yaml.safe_load(output[output.rindex("known_issues:") :])["known_issues"].values()
    return rule


def test_trends_show_flaky_rates_and_persistent_failures_with_a_draft_rule(report):
    green = {"steady": "passed", "racy": "passed", "broken": "passed"}
    red = {**green, "broken": "failed"}
    run = store_nightly_runs(green, green, red, {**red, "racy": ["failed", "passed"]})
    output = report("night-3")[1].partition("Reports: ")[2]
    since = "red since run night-2 (2026-12-27); changed then: vllm 0.31.0 -> 0.32.0"

    assert "vars.n=racy: flaky in 1 of 4 runs (25%)" in output and "steady" not in output
    assert f"vars.n=broken\n    {since}\n" in output
    assert parse_draft_rule(output)["when"] in ({"vars.n": "broken"}, {"vars.n": "broken", "parallel.tp": 2})
    assert parse_draft_rule(output)["error"] == "IndexError: list index out of range"
    assert [event.text for event in trend_events(run, HISTORY)] == ["flaky in 1 of 4 runs (25%)", since]


def test_many_cells_that_turned_red_together_share_a_rule(report):
    endings = {n: "failed" if n > 2 else "passed" for n in range(12)}
    store_nightly_runs(endings, endings)
    output = report("night-1")[1].partition("Staying red, from history (9)")[2]

    assert "not known to have passed before" in output and "and 4 more" in output
    assert parse_draft_rule(output)["when"] == {"vars.n": ">=3"}


def test_no_rule_is_drafted_for_an_error_verdict(report):
    store_nightly_runs({1: "passed"}, {1: "error"}, {1: "error"})
    output = report("night-2")[1]

    assert "were those of run night-0" in output and "known_issues" not in output


def test_a_damaged_history_is_reported_and_is_not_fatal(report):
    store_nightly_runs({1: "passed"})
    HISTORY.write_text(HISTORY.read_text()[:60])
    code, output = report("night-0")

    assert code == 0 and "history.json is damaged" in output


def test_draft_rules_are_printed_on_request_as_one_yaml_document(report):
    causes = [b.cause("the same five words start", type=name) for name in ("KeyError", "OSError")]
    store_run(
        "run", {1: "passed", **{n: [b.attempt("failed", cause=cause)] for n, cause in enumerate(causes, 2)}}
    )
    summary = report("run")[1]
    code, output = report("run", "--draft-rules")
    rules = yaml.safe_load(output)["known_issues"]

    assert "known_issues:" not in summary and summary.count("matrixrun report run --draft-rules") == 1
    assert code == 0 and list(rules) == ["same_five_words_start", "same_five_words_start_2"]
    assert {rule["error"] for rule in rules.values()} == set(map(str, causes))


def test_draft_rules_need_one_run_and_a_failure_that_a_rule_can_cover(report):
    store_run("run", {1: "passed", 2: "error"})

    assert "--draft-rules" not in report("run")[1]
    assert report("run", "--draft-rules") == (0, "# This run has no failure that a rule can cover.\n")
    code, output = report("run", "--draft-rules", "--compare", "run")
    assert code == 2 and "it reads one run" in output
