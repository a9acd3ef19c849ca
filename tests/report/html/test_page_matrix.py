"""Tests of the page's filters, grid and list, and of the browser's history, in real Chromium."""

import re

import builders as b
import pytest
from page_checks import grid_text
from playwright.sync_api import expect

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.report.writer import write_reports

READ_CONTROLS = """() => [...document.querySelectorAll("#filters :is(input, select)")]
  .map((control) => (control.type === "checkbox" ? control.checked : control.value))"""
# Finds text that is cut off, or that lies outside the screen and can be seen only by scrolling sideways.
FIND_UNREADABLE = """(selector) => [...document.querySelectorAll(selector)]
  .filter((e) => e.getBoundingClientRect().right > innerWidth || e.scrollWidth > e.clientWidth + 1)
  .map((e) => e.outerHTML)"""


def passing_run(cells):
    return b.run(cells, *(b.attempt_events(cell, "passed") for cell in cells))


def matrix_state(page):
    return page.evaluate(READ_CONTROLS), grid_text(page), page.locator("#count").inner_text()


def set_every_filter(page):
    page.get_by_label("Rows").select_option(label="parallel.replicas")
    page.get_by_role("checkbox", name="passed").uncheck()
    page.get_by_text("Filter by axis").click()
    page.get_by_label("model", exact=True).select_option(label="pixtral_12b")
    page.get_by_label("Search").fill("tokens")
    expect(page.locator("#count")).to_have_text("4 of 36 cells")


def test_the_controls_and_the_list_agree_after_back_forward_and_reload(open_report, nightly_report):
    page = open_report(nightly_report)
    page.get_by_role("link", name="Matrix").click()
    set_every_filter(page)
    filtered = matrix_state(page)

    page.locator("#cells a").first.click()
    for move, is_open in (
        (page.go_back, 0),
        (page.go_forward, 1),
        (page.go_back, 0),
        (page.go_back, 0),
        (page.reload, 0),
    ):
        move()
        expect(page.locator("dialog[open]")).to_have_count(is_open)
        assert matrix_state(page) == filtered


def test_filters_are_not_carried_over_to_another_run_at_the_same_address(open_report, tmp_path):
    page = open_report(tmp_path, passing_run([b.cell({"vars.a": 1, "vars.b": 2})]))
    page.get_by_label("Search").fill("nothing")
    write_reports(passing_run([b.cell()]), tmp_path)
    page.reload()

    expect(page.locator("#count")).to_have_text("1 of 1 cell")


@pytest.mark.parametrize("how", ["button", "escape", "backdrop"])
def test_closing_a_cell_leaves_nothing_in_the_history(open_report, nightly_report, how):
    page = open_report(nightly_report)
    url, cell = page.url, page.get_by_role("dialog")
    close = {
        "button": lambda: cell.get_by_role("button", name="Close").click(),
        "escape": lambda: page.keyboard.press("Escape"),
        "backdrop": lambda: page.mouse.click(5, 300),
    }[how]

    for follows_baseline in (False, True):
        page.locator(".failure a.cell").last.click()
        if follows_baseline:
            cell.locator("a.cell").click()
        close()
        expect(cell).to_be_hidden()
        assert page.url == url
    page.go_back()
    assert page.url == "about:blank"


def test_a_page_that_was_opened_at_a_cell_stays_open_when_the_cell_is_closed(open_report, nightly_report):
    address = open_report(nightly_report).locator(".failure a.cell").last.get_attribute("href")
    page = open_report(nightly_report, fragment=address)
    page.get_by_role("dialog").locator("a.cell").click()
    page.get_by_role("button", name="Close").click()

    expect(page.get_by_role("dialog")).to_be_hidden()
    assert page.url.endswith("report.html")


def test_the_arrow_keys_reach_every_square_of_a_sparse_grid(open_report, tmp_path):
    cells = [b.cell({"vars.a": a, "vars.b": n}) for a, n in ((0, 0), (1, 1), (1, 3), (2, 2), (3, 4), (4, 4))]
    page = open_report(tmp_path, passing_run(cells))
    page.locator("#grid button").first.focus()

    def visit(*keys):
        return [page.keyboard.press(key) or page.locator(":focus").get_attribute("title") for key in keys]

    ids = [cell.id for cell in cells]
    assert visit("Home", *["ArrowRight"] * 6) == [*ids, ids[-1]]
    assert visit(*["ArrowLeft"] * 5) == ids[-2::-1]
    assert [id[:8] for id in visit(*["ArrowDown"] * 4)] == [f"vars.a={n}" for n in (1, 2, 3, 4)]
    assert page.locator("#grid [tabindex='0']").count() == 1


def test_the_list_the_rules_and_a_cell_can_be_read_on_a_phone(open_report, nightly_report):
    page = open_report(nightly_report)
    page.set_viewport_size({"width": 390, "height": 800})
    row = page.locator("#cells tbody tr").first

    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(FIND_UNREADABLE, ".list td, nav, nav *") == []
    assert row.bounding_box()["height"] < 160
    assert (
        row.locator(".axis").first.evaluate("(e) => getComputedStyle(e, '::before').content") == '"model: "'
    )
    page.locator(".failure a.cell").last.click()
    assert page.evaluate(FIND_UNREADABLE, "dialog, dialog :is(td, dd)") == []


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("index out of range", ["fails", "fails_too", "known"]),
        ("leak", ["leaks"]),
        ("pid 4242", ["leaks"]),
        ("FLAKY", ["flakes"]),
        ("xfailed", ["known"]),
        ("issues/3", ["patched"]),
        ("timeout node-1", ["hangs"]),
    ],
)
def test_search_finds_verdicts_errors_leaks_rules_and_places(open_report, sample, tmp_path, search, found):
    page = open_report(tmp_path, sample)
    page.get_by_label("Search").fill(search)

    expect(page.locator("#cells .value")).to_have_text(found)


def test_search_finds_the_mismatch_of_an_xfailed_cell(open_report, tmp_path):
    cell = b.cell(rules=(b.rule(),))
    *attempt, finished = b.attempt_events(cell, "passed")
    compared = events.CellCompared(
        cell=cell.key, baseline="", cause=b.cause("a purple kite", type="Mismatch")
    )
    page = open_report(tmp_path, b.run([cell], attempt, compared, finished))
    page.get_by_label("Search").fill("purple")

    expect(page.locator("#cells tbody tr")).to_contain_text("xfailed")


def test_one_button_clears_all_filters_and_keeps_the_grids_axes(open_report, nightly_report):
    page = open_report(nightly_report)
    clear = page.get_by_role("button", name="Clear filters")
    page.get_by_label("Rows").select_option(label="parallel.replicas")
    unfiltered = matrix_state(page)
    expect(clear).to_be_disabled()

    for set_filters in (set_every_filter, lambda page: page.locator("#grid button").first.click()):
        set_filters(page)
        clear.click()
        assert matrix_state(page) == unfiltered


def test_a_cell_without_an_axis_is_placed_by_the_value_that_it_ran_with(open_report, tmp_path):
    cells = [
        b.cell({"case": "a", "driver": "python", "parallel.tp": 2, "model": "big", "vars.x": 1}),
        b.cell({"case": "b"}, groups={"model": "small"}),
    ]
    page = open_report(tmp_path, passing_run(cells))
    expected = {
        "driver": ["python", "command"],
        "parallel.tp": ["2", "1"],
        "model": ["big", "small"],
        "vars.x": ["(unset)", "1"],
    }

    for axis, values in expected.items():
        page.get_by_label("Rows").select_option(label=axis)
        assert [row[0] for row in grid_text(page)] == values


def test_each_cell_that_leaked_is_marked_and_has_its_own_pids(open_report, tmp_path):
    cells = [b.cell({"vars.n": name}) for name in "abc"]
    leaks = [
        tuple(Leak(kind="process", detail=f"pid {pid}: sleep 9") for pid in pids)
        for pids in ((11, 12), (21,), ())
    ]
    attempts = [b.attempt(leaks=each) for each in leaks]
    page = open_report(tmp_path, b.run(cells, *map(b.attempt_events, cells, attempts)))

    assert [row[1] for row in grid_text(page)] == ["✓ passed △ leak", "✓ passed △ leak", "✓ passed"]
    for rows in ("#remarks li", "#cells tbody tr:has(.leak-mark)"):
        assert [re.findall(r"pid (\d+)", text) for text in page.locator(rows).all_inner_texts()] == [
            ["11", "12"],
            ["21"],
        ]
    assert page.locator("#remarks").inner_text().count("pid 11") == 1
    assert page.locator("#tracks .bar", has_text="△").count() == 2
    page.get_by_label("Rows").select_option(label="(none)")
    expect(page.locator("#grid button")).to_have_accessible_name("3 passed; 2 with a leak")
