import re

import builders as b
import pytest
import sample_run
from hypothesis import example, given
from lxml import html
from markdown_it import MarkdownIt
from text_strategies import seeded, texts

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.report.commands import rerun_command
from matrixrun.report.describe import judge_all
from matrixrun.report.findings import collect_findings
from matrixrun.report.markdown import MAX_BYTES, STEP_SUMMARY_BYTES, append_step_summary, render_summary
from matrixrun.report.text import escape_ci_commands


def render_markdown(run):
    return render_summary(run, collect_findings(run, judge_all(run))).decode()


def render_html(run):
    return html.fromstring(MarkdownIt().enable(["table", "strikethrough"]).render(render_markdown(run)))


def test_a_failure_shows_its_cause_condition_rerun_command_and_draft_rule():
    cells = [b.cell({"parallel.tp": tp, "vars.n": n}) for tp in (1, 2) for n in (1, 2)]
    run = b.run(cells, *map(b.attempt_events, cells, ["passed", "passed", "failed", "failed"]))
    page = render_html(run)

    assert page.find("h2").text_content() == "❌ Failed: demo"
    assert page.find("h4").text_content() == "2 failed: IndexError: list index out of range"
    assert "fails exactly when parallel.tp>=2" in page.xpath("//li/code/text()")
    command, debug, draft = page.xpath("//pre/code/text()")
    assert command == rerun_command(run, cells[2]) + "\n"
    assert debug == f"matrixrun debug {command.removeprefix('matrixrun ')}"
    assert 'when: {parallel.tp: ">=2"}' in draft


@pytest.mark.parametrize(
    "text",
    [
        "Aborted: demo",
        "the run was interrupted",
        "3 failed, 1 timeout, 1 error, 1 xpassed, 1 not_run, 1 flaky, 1 xfailed, 3 passed, 2 skipped",
        "vars.n=flakes flaky in 3 of 20 runs (15%)",
        "pid 4242",
        "GPU 1 of node-1 is set aside",
        "needs 4 GPUs",
        "overflow (owner/repo#1) is stale",
    ],
)
def test_the_summary_includes_everything_that_needs_attention(sample, text):
    assert text in render_html(sample).text_content()


def test_a_rule_links_to_its_issue(sample):
    assert sample_run.XFAIL.link in render_html(sample).xpath("//a/@href")


def test_a_green_run_is_two_lines():
    assert (
        render_markdown(b.run([b.cell()], b.attempt_events(b.cell(), "passed")))
        == "## ✅ Passed: `demo`\n\n1 passed in 1m00s.\n"
    )


def test_a_repeated_cell_shows_its_failure_rate():
    rounds = [b.attempt("failed" if n == 2 else "passed", round=n) for n in range(1, 5)]
    assert "failed in 1 of 4 rounds (25%)" in render_markdown(
        b.run([b.cell()], b.attempt_events(b.cell(), *rounds))
    )


@seeded
@given(texts())
@example("`` ` ```\n```\n</details><img src=x> [a](http://b) @someone | ~~c~~\n# d\n    e")
@example("`")
def test_user_text_appears_only_inside_code_spans(text):
    text = f"{text}MARK{text}"
    rule = b.rule(text, issue=text, link=f"https://example.org/{text}", reason=text)
    red, flaky = (b.cell({"vars.n": f"{text}{n}"}, suite=text) for n in range(2))
    known = b.cell(suite=text, rules=(rule,))
    cause, leaks = b.cause(text, type=text, code=text), (Leak(kind="shm", detail=text),)
    failure = b.attempt("failed", cause=cause, notes=(text,), leaks=leaks, log=text)
    notices = [events.Noticed(time=0, text=text), events.TrendFound(cell=red.key, text=text)]
    run_events = (
        b.attempt_events(red, failure),
        b.attempt_events(flaky, failure, "passed"),
        b.attempt_events(known, failure),
        notices,
    )
    run = b.run([red, flaky, known], *run_events)
    page = render_html(run)

    assert "MARK" not in "".join(page.xpath("//text()[not(ancestor::code)]"))
    assert [len(page.xpath(f"//{tag}")) for tag in ("h2", "h4", "details", "a", "img")] == [1, 1, 1, 1, 0]
    assert escape_ci_commands(render_markdown(run)) == render_markdown(run)


def test_thousands_of_long_failures_fit_a_comment_and_the_rest_are_counted():
    cells = [b.cell({"vars.n": n}) for n in range(1000)]
    causes = [b.cause("é\n" * 3000, type=f"Error{chr(0x4E00 + n % 50)}", code="é" * 900) for n in range(1000)]
    text = render_markdown(
        b.run(
            cells,
            *(
                b.attempt_events(cell, b.attempt("failed", cause=cause))
                for cell, cause in zip(cells, causes, strict=True)
            ),
        )
    )

    assert len(text.encode()) <= MAX_BYTES
    assert text.count("\n#### ") + int(re.search(r"(\d+) more are in", text)[1]) == 50


@pytest.mark.parametrize(
    ("free_bytes", "last", "problem"),
    [(10_000, "is applied", None), (400, "The rest is in", None), (20, "xxx", "limit of 1 MiB")],
)
def test_githubs_summary_is_added_to_and_stays_within_its_limit(
    sample, tmp_path, monkeypatch, free_bytes, last, problem
):
    (tmp_path / "summary.md").write_text(render_markdown(sample))
    step, earlier = tmp_path / "step", "x" * (STEP_SUMMARY_BYTES - free_bytes)
    step.write_text(earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    error = append_step_summary(tmp_path)

    assert problem in error if problem else error is None
    assert step.read_text().startswith(earlier) and step.stat().st_size <= STEP_SUMMARY_BYTES
    assert last in step.read_text().strip().splitlines()[-1]


def test_an_unwritable_step_summary_is_reported(tmp_path, monkeypatch):
    (tmp_path / "summary.md").write_text("text")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "gone/step"))
    assert "gone/step): No such file" in append_step_summary(tmp_path)


def test_each_cell_that_leaked_is_listed_with_its_own_pid():
    cells = [b.cell({"vars.n": n}) for n in (1, 2)]
    attempts = [b.attempt(leaks=(Leak(kind="process", detail=f"pid {pid}"),)) for pid in (11, 22)]
    run = b.run(cells, *map(b.attempt_events, cells, attempts))

    assert re.search(r"vars.n=1[^,]*pid 11.*vars.n=2[^,]*pid 22", render_markdown(run))
