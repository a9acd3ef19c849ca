"""Tests of report.html in real Chromium."""

import json
import re

import builders as b
import large_run
import pytest
import sample_run
from gated_runs import GatedProject
from page_checks import FIND_LOW_CONTRAST, MARKUP, grid_text, percent_spans
from playwright.sync_api import expect

from matrixrun.core import events
from matrixrun.core.attempt import Leak, SharedEngine
from matrixrun.core.machine import Facts
from matrixrun.report.changes import bisect_commands
from matrixrun.report.commands import cell_commands
from matrixrun.report.html import data
from matrixrun.report.trends import trend_events
from matrixrun.storage.history.store import record_run


def test_failures_are_visible_without_scrolling(open_report, nightly_report):
    page = open_report(nightly_report)
    first = page.locator(".failure").first

    expect(page.locator("h1")).to_have_text("Failed: nightly")
    assert page.locator(".failure h3").all_text_contents() == [str(large_run.SHAPE), str(large_run.DIFFERS)]
    expect(first.locator(".explanation")).to_have_text(
        "fails exactly when model=pixtral_12b and parallel.tp>=2 and engine.enable_prefix_caching=true"
    )
    for text in ("4 failed", "matrixrun suite=nightly --cell", "Draft rule", "vllm 0.31.0 -> 0.32.0"):
        expect(first.get_by_text(text)).to_be_in_viewport()
    first.get_by_text("Draft rule").click()
    expect(first.get_by_text("known_issues:")).to_be_visible()
    expect(page.locator("#rules tbody")).to_contain_text(
        re.compile("applied.*compile_cache_race.*2 xfailed", re.S)
    )

    first.get_by_role("button", name="Copy").first.click()
    expect(first.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == first.locator("pre").first.text_content()


def test_failures_are_shown_without_javascript(browser, nightly_report):
    with browser.new_context(java_script_enabled=False, offline=True) as plain:
        page = plain.new_page()
        page.goto((nightly_report / "report.html").as_uri())
        shown = page.locator("body").inner_text()

    assert all(text in shown for text in (str(large_run.SHAPE), "parallel.tp>=2", "--cell", "need scripts"))


def test_the_grid_takes_any_two_axes_and_the_filters_narrow_it(open_report, nightly_report):
    page = open_report(nightly_report)
    assert grid_text(page)[1] == ["pixtral_12b", "✓ 4 passed", "✕ 2 failed of 4", "✕ 2 failed of 4"]

    page.get_by_label("Rows").select_option(label="engine.enable_prefix_caching")
    page.get_by_label("Columns").select_option(label="parallel.replicas")
    assert grid_text(page)[1] == ["true", "✕ 3 failed of 9", "✕ 2 failed of 9"]

    page.locator("#grid tbody tr").last.locator("button").first.click()
    expect(page.locator("#count")).to_have_text("9 of 36 cells, in the chosen square")
    page.get_by_role("checkbox", name="passed").uncheck()
    expect(page.locator("#count")).to_have_text("8 of 36 cells")
    page.get_by_text("Filter by axis").click()
    page.get_by_label("model", exact=True).select_option(label="qwen_vl_3b")
    expect(page.locator("#count")).to_have_text("2 of 36 cells")
    page.get_by_label("Search").fill("ADDRESS")
    expect(page.locator("#cells tbody tr")).to_have_text([re.compile("flaky.*qwen_vl_3b")])
    page.get_by_label("Search").fill("no such thing")
    expect(page.locator("#count")).to_have_text("0 of 36 cells")


def test_the_timeline_shows_the_plan_the_attempts_a_retry_and_idle_time(open_report, tmp_path):
    cell = b.cell()
    attempts = [
        b.attempt(ending, start=b.START + start, end=b.START + start + 25, gpus=("1",))
        for ending, start in (("failed", 0), ("passed", 75))
    ]
    all_events = b.make_events([cell], b.attempt_events(cell, *attempts), nodes=(b.node(gpus=2),))
    all_events[1] = events.CellPlanned(
        cell=cell, slot=events.Slot(start=0, end=50, node="node-1", gpus=("1",))
    )
    page = open_report(tmp_path, b.replay(all_events))
    unused, used, _ = page.locator(".track").all()

    expect(unused).to_have_text("GPU 0 100% idle")
    expect(used).to_contain_text("GPU 1 50% idle")
    assert percent_spans(used, ".planned > *") == [[0, 50]]
    assert percent_spans(used, ".bar") == [[0, 25], [75, 25]]
    assert percent_spans(used, ".idle") == [[25, 50]]
    assert used.locator(".bar").all_text_contents() == ["✕ vars.n=1", "↻✓ vars.n=1"]


def test_a_cell_shows_its_log_at_the_cause_and_its_answers_beside_the_baselines(open_report, nightly_report):
    page = open_report(nightly_report)
    cell = page.get_by_role("dialog")

    page.locator(".failure a.cell").first.click()
    expect(cell.locator(".log mark")).to_have_text(str(large_run.SHAPE))
    expect(cell.locator(".log mark")).to_have_attribute("data-line", "34")
    expect(cell.locator(".log mark")).to_be_in_viewport()
    for text in ("parallel.tp: 2", "engine.enable_prefix_caching: true", "vllm 0.32.0"):
        expect(cell).to_contain_text(text)

    cell.get_by_role("button", name="Close").click()
    page.locator(".failure a.cell").last.click()
    expect(cell.locator(".answers tbody tr").first.locator("td")).to_have_text(
        ["2", "The shape is a purple kite.", "The shape is a blue triangle."]
    )
    expect(cell.locator(".answers mark")).to_have_text(["purple kite.", "blue triangle."])
    cell.locator("a.cell").click()
    expect(cell.locator("h2")).to_contain_text("parallel.tp=1")


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("leaks", ["pid 4242: sleep 1000"]),
        ("hangs", ["no output for 600s", "wait (threading.py:327)"]),
        ("flakes", ["Attempt 1", "Attempt 2", "a retry may pass", "flaky in 3 of 20 runs"]),
        ("patched", ["engine.enforce_eager: true", sample_run.PATCH.link]),
        ("unfit", ["needs 4 GPUs"]),
    ],
)
def test_a_url_fragment_opens_a_cells_details(open_report, sample, tmp_path, name, texts):
    number = list(sample_run.VERDICTS).index(f"vars.n={name}")
    cell = open_report(tmp_path, sample, f"#cell-{number}").get_by_role("dialog")

    expect(cell.locator("h2")).to_have_text(f"vars.n={name}")
    assert [text for text in texts if text not in cell.inner_text()] == []


def test_the_keyboard_alone_reaches_the_grid_the_timeline_and_a_cell(open_report, nightly_report):
    page = open_report(nightly_report)
    press, focused = page.keyboard.press, page.locator(":focus")

    def tab_to(selector):
        for _ in range(60):
            press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return expect(focused).to_have_css("outline-style", "solid")
        return pytest.fail(f"Tab does not reach {selector}")

    tab_to("#grid button")
    for key in ("ArrowDown", "ArrowRight", "Enter", "Tab", "Tab"):
        press(key)
    expect(page.locator("#count")).to_contain_text("4 of 36")
    expect(focused).to_have_accessible_name(re.compile("failed: .*pixtral_12b.*parallel.tp=2"))

    for step in (lambda: None, lambda: (tab_to(".bar"), press("ArrowRight"))):
        step()
        opener = focused.get_attribute("aria-label")
        press("Enter")
        expect(page.get_by_role("dialog").get_by_role("button", name="Close")).to_be_focused()
        press("Escape")
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(focused).to_have_attribute("aria-label", opener)


def test_every_verdict_has_its_own_label_and_icon(open_report, sample, tmp_path):
    shown = {row[0]: row[1].split()[:2] for row in grid_text(open_report(tmp_path, sample))}

    assert {f"vars.n={name}": word for name, (_, word) in shown.items()} == sample_run.VERDICTS
    assert len({mark for mark, _ in shown.values()}) == len(set(sample_run.VERDICTS.values()))


def test_both_themes_can_be_selected_and_have_enough_contrast(open_report, sample, nightly_report, tmp_path):
    for page in (
        open_report(*where) for where in ((nightly_report, None, "#cell-0"), (tmp_path, sample, "#cell-4"))
    ):
        backgrounds = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert page.evaluate(FIND_LOW_CONTRAST) == []
        assert backgrounds[0] != backgrounds[1]

    page.keyboard.press("Escape")
    page.get_by_role("button", name="Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", backgrounds[0])


def test_a_cell_that_turned_red_shows_what_changed_and_the_bisect_commands(open_report, tmp_path):
    cell, searches = (
        b.cell(),
        (("--good", "abc", "--bad", "def"), ("--package", MARKUP, "--good", "1", "--bad", "2")),
    )
    changes = events.ChangesFound(cells=(cell.key,), text=f"since it passed: {MARKUP}", searches=searches)
    run = b.run([cell], b.attempt_events(cell, "failed"), changes)
    page = open_report(tmp_path, run, "#cell-0")

    for place in (page.locator(".failure"), page.locator("dialog")):
        expect(place.locator("dt:text-is('changed') + dd")).to_have_text(changes.text)
        commands = place.locator("dt:text-is('bisect') + dd pre").all_text_contents()
        assert len(commands) == 2 and commands == bisect_commands(run, run.records[cell.key])


def test_cells_on_one_engine_are_listed_marked_and_linked(open_report, tmp_path):
    cells = [b.cell({"vars.n": name}) for name in ("first", "second")]
    attempts = [
        b.attempt(
            start=b.START + n,
            end=b.START + n + 1,
            shared_engine=SharedEngine(cell=cells[0].key, attempt=1, position=n + 1),
        )
        for n in range(2)
    ]
    page = open_report(tmp_path, b.run(cells, *map(b.attempt_events, cells, attempts)))

    expect(page.locator("#remarks a.cell")).to_have_text([cell.id for cell in cells])
    expect(page.locator("#tracks .bar")).to_have_text(["✓ vars.n=first", "⇢✓ vars.n=second"])
    page.locator("#tracks .bar").last.click()
    expect(page.locator("dialog")).to_contain_text("shared: turn 2")
    page.locator("dialog a.cell").click()
    expect(page.locator("dialog h2")).to_have_text(cells[0].id)


def test_user_text_cannot_inject_markup(open_report, tmp_path):
    text = MARKUP
    rule = b.rule(text, issue=text, link="javascript:alert(1)", reason=text, error="other")
    settings = {"driver": "vllm", f"env.{text}": text}
    red, passing = (
        b.cell({f"vars.{text}": f"{text}{n}"}, set=settings, suite=text, rules=(rule,)) for n in (1, 2)
    )
    (tmp_path / "a.log").write_bytes(text.encode() + b"\n\x1b[31m\0\xff")
    prompt = {"format": 1, "row": 0, "prompt": text, "expected": text, "turn": 1}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(prompt))
    (tmp_path / "outputs.jsonl").write_text(json.dumps({"format": 1, "row": 0, "text": text + "\ud800"}))
    attempt = b.attempt(
        "failed",
        cause=b.cause(text, type=text, code=text, line=1),
        leaks=(Leak(kind="shm", detail=text),),
        facts=Facts(versions={text: text}),
        metrics={text: float("nan")},
        node=text,
        gpus=(text,),
        notes=(text + "\udcff",),
        phase=text,
        log="a.log",
        out=".",
        stacks="javascript:alert(1)",
    )
    run_events = [events.Noticed(time=0, text=text), events.TrendFound(cell=red.key, text=text)]
    run = b.run(
        [red, passing], b.attempt_events(red, attempt), b.attempt_events(passing, "passed"), run_events
    )
    page = open_report(tmp_path, run, "#cell-0")
    cell = page.get_by_role("dialog")

    assert page.title().startswith(f"Failed: {text}")
    expect(cell.locator("h2")).to_have_text(red.id)
    expect(cell.locator(".log mark")).to_have_text(text)
    expect(cell.locator(".answers td")).to_contain_text(["0", text, text, text])
    assert cell.locator(".copyable pre").all_text_contents() == list(cell_commands(run, red).values())
    assert f"{text}: {text}" in page.locator(".failure h3").all_text_contents()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert set(page.eval_on_selector_all("a", "(links) => links.map((link) => link.protocol)")) == {"file:"}


@pytest.mark.parametrize(("cells", "outcome"), [([], "Nothing ran"), ([b.cell({})], "Aborted")])
def test_a_run_without_cells_or_axes_has_a_page(open_report, tmp_path, cells, outcome):
    page = open_report(tmp_path, b.run(cells))

    expect(page.locator("h1")).to_contain_text(outcome)
    expect(page.locator("#timeline .card")).to_have_text("No cell had an attempt.")


def test_a_large_run_keeps_its_worst_cells_and_draws_only_what_can_be_seen(
    open_report, tmp_path, monkeypatch
):
    monkeypatch.setattr(data, "MAX_CELLS", 10_000)
    cells = [b.cell({"vars.a": n % 101, "vars.b": n // 101}) for n in range(10_100)]
    attempts = [b.attempt(start=b.START + n, end=b.START + n + 1) for n in range(len(cells) - 1)]
    page = open_report(tmp_path, b.run(cells, *map(b.attempt_events, cells, [*attempts, "failed"])))

    expect(page.locator("#matrix")).to_contain_text("the worst 10,000 cells")
    expect(page.locator("#cells tbody tr").first).to_contain_text("failed")
    assert page.locator("#grid button.red").count() == page.locator("#tracks .bar.red").count() == 1
    assert page.locator("*").count() < 6000

    page.get_by_label("Search").fill("IndexError")
    expect(page.locator("#count")).to_have_text("1 of 10,000 cells")
    assert page.locator("#tracks .bar", has_text="attempts").count() > 100
    for _ in range(8):
        page.get_by_role("button", name="Zoom in").click()
    assert page.locator("#tracks .bar", has_text="attempts").count() == 0
    assert 39 <= page.locator("#tracks .bar").count() <= 42


SWEEP = """
    set:
      model: {id: org/model, heads: 8, kv_heads: 8, layers: 2, head_dim: 8, weights: 1MiB, dtype: bfloat16}
      workload: {data: [{prompt: q, expected: "4"}], score: exact}
      baseline: {vars.v: old}
      gates: {ttft_p99: {max: 2s, max_rise: 10%}}
    matrix: {vars.v: [old, new], vars.concurrency: [32, 1, 8]}
"""


def test_gates_a_sweep_and_the_history_of_each_metric(open_report, tmp_path):
    project, history = GatedProject(tmp_path, SWEEP), tmp_path / "history.json"
    for day in range(4):

        def measure(vars, round, day=day):
            load, is_worse = vars["concurrency"], vars["v"] == "new" and day == 3
            latency = (0.4 + load / 40 + day / 100) * (1.3 if is_worse else 1.02 if vars["v"] == "new" else 1)
            rows = [n >= (30 if is_worse and load == 32 else 10) for n in range(100)]
            speed = {
                "tokens_per_second": 128 * load / latency,
                "latency_p50": latency,
                "ttft_p99": latency / 4,
            }
            return {"rows": rows, **speed, MARKUP: 1}

        run = project.run(measure, name=f"day-{day}", day=day)
        record_run(history, run, f"day-{day}")
    for event in trend_events(run, history):
        run.on_event(event)
    page = open_report(tmp_path / "day-3", run)

    expect(page.locator("#gates tbody").first).to_contain_text(
        re.compile(r"ttft_p99\s+0.39975 s\s*0.3075 s\s*\+30.0%")
    )
    expect(page.locator("#sweeps .series")).to_have_count(2)
    expect(page.locator("#sweeps .series").first.locator("text")).to_have_text(["1", "8", "32"])
    page.get_by_label("Latency", exact=True).select_option(label="ttft_p99")
    expect(page.locator("#sweeps svg")).to_have_attribute("aria-label", "ttft_p99 against tokens_per_second")
    accuracy = page.locator("#histories figure").first
    expect(accuracy.locator("circle")).to_have_count(4)
    expect(accuracy.locator("circle.red")).to_have_count(1)
    assert page.evaluate(FIND_LOW_CONTRAST) == []
    page.locator("#sweeps .series").last.locator("circle").last.click()
    expect(page.locator("dialog")).to_contain_text(re.compile("Rows that turned wrong.*q11"))
