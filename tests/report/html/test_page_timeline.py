"""Tests of the page's timeline, and of attempts with several parts, in real Chromium."""

import builders as b
import pytest
from page_checks import FIND_LOW_CONTRAST, MARKUP, percent_spans
from playwright.sync_api import expect

from matrixrun.core import events
from matrixrun.core.attempt import EndedPart


def timed_run(*times, notices=()):
    """Build a run with a cell on GPU 0 for each pair of a start and an end."""
    cells = [b.cell({"model": f"llama_{n}", "parallel.tp": 1}) for n in range(len(times))]
    attempts = [b.attempt(start=b.START + start, end=b.START + end, gpus=("0",)) for start, end in times]
    return b.run(cells, *notices, *map(b.attempt_events, cells, attempts), nodes=(b.node(gpus=1),))


def test_a_shared_gpu_is_idle_only_while_no_cell_uses_it(open_report, tmp_path):
    page = open_report(tmp_path, timed_run((0, 60), (10, 20), (15, 30), (80, 100)))

    assert page.locator("#tracks .lanes .lane").count() == 3
    assert percent_spans(page, ".idle") == [[60, 20]]
    expect(page.locator("#tracks")).to_contain_text("20% idle")


def test_the_time_before_the_first_attempt_is_explained(open_report, tmp_path):
    notices = [
        events.Noticed(time=b.START + time, text=text, warning=False)
        for time, text in ((12, "Waiting for a node"), (70, "Something later"))
    ]
    page = open_report(tmp_path, timed_run((40, 100), notices=notices))
    summary = page.locator("#timeline-summary").inner_text()

    assert "The first 40s were start-up" in summary and "At 12s: Waiting for a node" in summary
    assert "Something later" not in summary
    assert (percent_spans(page, ".start-up"), percent_spans(page, ".idle")) == ([[0, 40]], [])
    expect(page.locator("#tracks .track").first).to_contain_text("GPU 0 0% idle")


def test_zoom_gives_a_short_bar_room_for_its_name(open_report, tmp_path):
    page = open_report(tmp_path, timed_run((0, 48), (48, 52), (52, 100)))
    bars = page.locator("#tracks .bar")
    whole = ["✓ model=llama_0,parallel.tp=1", "✓ llama_1 tp=1", "✓ model=llama_2,parallel.tp=1"]
    expect(bars).to_have_text(whole)
    bars.nth(1).focus()
    expect(page.locator("#bar-caption")).to_contain_text("model=llama_1,parallel.tp=1: attempt 1")

    for _ in range(3):
        page.get_by_role("button", name="Zoom in").click()
    assert percent_spans(page, ".bar") == [[0, 34], [34, 32], [66, 34]]
    expect(bars.nth(1)).to_have_text("✓ model=llama_1,parallel.tp=1")
    expect(page.locator(".ticks > *").first).to_have_text("44s")

    page.get_by_role("slider").press("End")
    expect(bars).to_have_text(whole[2:])
    page.get_by_role("button", name="Whole run").click()
    expect(bars).to_have_text(whole)

    bars.first.hover(position={"x": 5, "y": 5})
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    expect(bars).to_have_text(whole[:1])


@pytest.fixture
def run_with_parts(tmp_path):
    """A cell whose second rank of `decode` fails."""
    places = [(MARKUP, 0, "a", ()), ("decode", 0, "a", ("0",)), ("decode", 1, "b", ("0", "1"))]
    parts = []
    for index, (role, rank, node, gpus) in enumerate(places):
        (tmp_path / f"{index}.log").write_text(f"the log of part {index}\nits last line\n")
        ending = "failed" if rank else "interrupted"
        parts.append(EndedPart(role=role, rank=rank, node=node, gpus=gpus, ending=ending, log=f"{index}.log"))
    cell, cause = b.cell(), b.cause(line=2, part="decode on b")
    attempt = b.attempt("failed", start=b.START, node="a", cause=cause, log="2.log", parts=tuple(parts))
    all_events = b.make_events(
        [cell], b.attempt_events(cell, attempt), nodes=(b.node("a", 1), b.node("b", 2))
    )
    all_events[1] = events.CellPlanned(
        cell=cell, slot=events.Slot(start=0, end=9, node="a", parts=tuple(parts))
    )
    return b.replay(all_events)


def test_each_part_has_a_bar_on_its_own_gpus(open_report, tmp_path, run_with_parts):
    page = open_report(tmp_path, run_with_parts)
    tracks = page.locator("#tracks .track")

    expect(tracks.locator("b")).to_have_text(["a GPU 0", "a CPU", "b GPU 0", "b GPU 1"])
    expect(tracks.locator(".bar")).to_contain_text(["○ decode rank 0", MARKUP, *["✕ decode rank 1"] * 2])
    expect(tracks.locator(".planned > *")).to_have_count(4)


def test_each_part_shows_its_role_place_and_own_log(open_report, tmp_path, run_with_parts):
    page = open_report(tmp_path, run_with_parts, "#cell-0")
    parts = page.locator("dialog .part")

    expect(parts.locator("summary")).to_have_text(
        [
            f"{MARKUP} on a ○ interrupted",
            "decode rank 0 on a GPU 0 ○ interrupted",
            "decode rank 1 on b GPU 0,1 ✕ failed had the cause",
        ]
    )
    expect(parts.locator(".log")).to_contain_text([f"the log of part {index}" for index in range(3)])
    expect(parts.locator("a")).to_have_text(["0.log", "1.log", "2.log"])
    expect(page.locator("dialog .log mark")).to_be_in_viewport()
    assert page.evaluate(FIND_LOW_CONTRAST) == []
