import re

import builders as b
import pytest
import sample_run
from any_text import seeded, texts
from hypothesis import example, given
from lxml import html
from markdown_it import MarkdownIt

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.report.account import judge_all
from matrixrun.report.commands import rerun_command
from matrixrun.report.findings import findings_of
from matrixrun.report.summary import MAX_BYTES, STEP_SUMMARY_BYTES, append_step_summary, render_summary
from matrixrun.report.text import inert


def summary(run):
    return render_summary(run, findings_of(run, judge_all(run))).decode()


def rendered(run):
    return html.fromstring(MarkdownIt().enable(["table", "strikethrough"]).render(summary(run)))


def test_it_gives_the_cause_the_axes_by_their_keys_the_rerun_and_the_rule():
    cells = [b.cell({"parallel.tp": tp, "vars.n": n}) for tp in (1, 2) for n in (1, 2)]
    run = b.run(cells, *map(b.tried, cells, ["passed", "passed", "failed", "failed"]))
    page = rendered(run)

    assert page.find("h2").text_content() == "❌ Failed: demo"
    assert page.find("h4").text_content() == "2 failed: IndexError: list index out of range"
    assert "fails exactly when parallel.tp>=2" in page.xpath("//li/code/text()")
    command, draft = page.xpath("//pre/code/text()")
    assert command == rerun_command(run, cells[2]) + "\n"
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
def test_it_leaves_out_nothing_that_needs_a_look(sample, text):
    assert text in rendered(sample).text_content()


def test_a_rule_links_to_its_issue(sample):
    assert sample_run.XFAIL.link in rendered(sample).xpath("//a/@href")


def test_a_green_run_is_two_lines():
    assert (
        summary(b.run([b.cell()], b.tried(b.cell(), "passed")))
        == "## ✅ Passed: `demo`\n\n1 passed in 1m00s.\n"
    )


def test_a_race_that_was_hunted_has_its_rate():
    rounds = [b.attempt("failed" if n == 2 else "passed", round=n) for n in range(1, 5)]
    assert "failed in 1 of 4 rounds (25%)" in summary(b.run([b.cell()], b.tried(b.cell(), *rounds)))


@seeded
@given(texts())
@example("`` ` ```\n```\n</details><img src=x> [a](http://b) @someone | ~~c~~\n# d\n    e")
@example("`")
def test_any_text_stays_in_code(text):
    text = f"{text}MARK{text}"
    rule = b.rule(text, issue=text, link=f"https://example.org/{text}", reason=text)
    red, flaky = (b.cell({"vars.n": f"{text}{n}"}, suite=text) for n in range(2))
    known = b.cell(suite=text, rules=(rule,))
    cause, leaks = b.cause(text, type=text, code=text), (Leak(kind="shm", detail=text),)
    failure = b.attempt("failed", cause=cause, notes=(text,), leaks=leaks, log=text)
    said = [events.Noticed(time=0, text=text), events.TrendFound(cell=red.key, text=text)]
    happened = (b.tried(red, failure), b.tried(flaky, failure, "passed"), b.tried(known, failure), said)
    run = b.run([red, flaky, known], *happened)
    page = rendered(run)

    assert "MARK" not in "".join(page.xpath("//text()[not(ancestor::code)]"))
    assert [len(page.xpath(f"//{tag}")) for tag in ("h2", "h4", "details", "a", "img")] == [1, 1, 1, 1, 0]
    assert inert(summary(run)) == summary(run)


def test_thousands_of_long_failures_fit_a_comment_and_the_rest_are_counted():
    cells = [b.cell({"vars.n": n}) for n in range(1000)]
    causes = [b.cause("é\n" * 3000, type=f"Error{chr(0x4E00 + n % 50)}", code="é" * 900) for n in range(1000)]
    text = summary(
        b.run(cells, *(b.tried(c, b.attempt("failed", cause=x)) for c, x in zip(cells, causes, strict=True)))
    )

    assert len(text.encode()) <= MAX_BYTES
    assert text.count("\n#### ") + int(re.search(r"(\d+) more are in", text)[1]) == 50


@pytest.mark.parametrize(
    ("room", "last", "problem"),
    [(10_000, "is applied", None), (400, "The rest is in", None), (20, "xxx", "1 MiB is used up")],
)
def test_githubs_summary_is_added_to_and_stays_within_its_limit(
    sample, tmp_path, monkeypatch, room, last, problem
):
    (tmp_path / "summary.md").write_text(summary(sample))
    step, earlier = tmp_path / "step", "x" * (STEP_SUMMARY_BYTES - room)
    step.write_text(earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    said = append_step_summary(tmp_path)

    assert problem in said if problem else said is None
    assert step.read_text().startswith(earlier) and step.stat().st_size <= STEP_SUMMARY_BYTES
    assert last in step.read_text().strip().splitlines()[-1]


def test_a_step_summary_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "summary.md").write_text("text")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "gone/step"))
    assert "gone/step): No such file" in append_step_summary(tmp_path)
