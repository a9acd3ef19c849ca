import os
import re

import builders as b
import junitparser
import pytest
import sample_run
from hypothesis import given
from hypothesis import strategies as st
from junit2htmlreport.parser import Junit
from lxml import etree
from text_strategies import seeded, texts

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.report.junit import render
from matrixrun.report.writer import write_reports

SCHEMA = os.environ.get("JUNIT_SCHEMA")
NAMES = [id.removeprefix("vars.n=") for id in sample_run.VERDICTS]
RETRIES = ("flakyFailure", "rerunFailure")
# For each element: its required attributes, its optional ones, and a pattern for its children's tags.
# Jenkins's schema accepts all of this. The schema itself is not in this repository.
ELEMENTS = {
    "testsuites": ("", "name time tests failures errors", "(testsuite )*"),
    "testsuite": ("name tests failures errors", "skipped time timestamp file", "(testcase )*"),
    "testcase": (
        "name",
        "classname time",
        "(skipped |error |failure )?(rerunFailure )*(flakyFailure )*(system-out )?",
    ),
    "skipped": ("", "message", ""),
    "system-out": ("", "", ""),
    "stackTrace": ("", "", ""),
    **dict.fromkeys(("error", "failure"), ("", "type message", "")),
    **dict.fromkeys(RETRIES, ("type", "message", "(stackTrace )?")),
}


def write_junit(run, folder):
    write_reports(run, folder)
    return etree.parse(folder / "junit.xml")


def find_case(tree, name):
    return tree.xpath("//testcase[@name=$name]", name=f"vars.n={name}")[0]


def failing_run(folder, log, line=None, count=1):
    (folder / "a.log").write_bytes(log)
    cells = [b.cell({"vars.n": n}) for n in range(count)]
    attempt = b.attempt("failed", cause=b.cause(line=line), log="a.log")
    return b.run(cells, *(b.attempt_events(cell, attempt) for cell in cells))


def test_it_is_valid_for_jenkins(sample, tmp_path):
    if not SCHEMA:
        pytest.skip("set JUNIT_SCHEMA to the path of Jenkins's junit-10.xsd")
    schema = etree.XMLSchema(etree.parse(SCHEMA))
    schema.assertValid(write_junit(sample, tmp_path))
    schema.assertValid(write_junit(b.run([]), tmp_path))


def test_elements_have_only_the_allowed_attributes_and_children_in_order(sample, tmp_path):
    elements = [*write_junit(sample, tmp_path).iter(), *write_junit(b.run([]), tmp_path).iter()]
    assert {element.tag for element in elements} == set(ELEMENTS)
    for element in elements:
        required, optional, children = ELEMENTS[element.tag]
        assert set(required.split()) <= set(element.attrib) <= {*required.split(), *optional.split()}
        assert re.fullmatch(children, "".join(f"{child.tag} " for child in element))
        assert re.fullmatch(r"\d+(\.\d{1,3})?", element.get("time", "0"))


def test_each_verdict_has_its_one_element(sample, tmp_path):
    tree = write_junit(sample, tmp_path)
    found = {n: [(e.tag, e.get("type")) for e in find_case(tree, n) if e.tag != "system-out"] for n in NAMES}
    assert found == {
        **{name: [] for name in ("passes", "leaks", "patched")},
        **{name: [("failure", "fail")] for name in ("fails", "fails_too", "differs")},
        **{name: [("skipped", None)] for name in ("known", "barred", "unfit", "late")},
        "flakes": [("flakyFailure", "fail")],
        "hangs": [("failure", "timeout")],
        "lost": [("error", "error"), ("rerunFailure", "error")],
        "fixed": [("failure", "xpass")],
    }
    outcomes = [find_case(tree, name)[0].get("message").split(":")[0] for name in ("known", "unfit", "late")]
    assert outcomes == ["xfail", "skipped", "not-run"]


def test_junitparser_counts_what_the_file_says(sample, tmp_path):
    root = write_junit(sample, tmp_path).getroot()
    report = junitparser.JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    report.update_statistics()
    assert (report.tests, report.failures, report.errors, report.skipped) == (15, 5, 2, 4)
    assert [root.get(key) for key in ("tests", "failures", "errors", "time")] == ["15", "5", "2", "626.000"]
    assert root[0].get("file") == "suites/demo.yaml"


def test_junit2html_reads_the_same_verdicts(sample, tmp_path):
    write_reports(sample, tmp_path)
    (suite, _) = Junit(str(tmp_path / "junit.xml")).suites
    outcomes = {
        "passed": "passed",
        "flaky": "passed",
        "xfailed": "skipped",
        "skipped": "skipped",
        "not_run": "skipped",
    }
    assert {case.name: str(case.outcome()) for case in suite.all()} == {
        id: outcomes.get(verdict, "failed") for id, verdict in sample_run.VERDICTS.items()
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("fails", "at: return rows[3]"),
        ("fails", "attempt-1.log:4"),
        ("fails", "rerun: matrixrun suite=demo -m --cell vars.n=fails"),
        ("fails", sample_run.LOG),
        ("hangs", "attempt-1.stacks.txt"),
        ("leaks", "pid 4242"),
        ("flakes", "retried: a retry may pass"),
        ("known", sample_run.XFAIL.link),
        ("fixed", sample_run.XFAIL.link),
        ("barred", sample_run.SKIP.link),
        ("patched", sample_run.PATCH.link),
    ],
)
def test_a_case_includes_the_details_needed_to_act(sample, tmp_path, name, text):
    assert text in "".join(find_case(write_junit(sample, tmp_path), name).itertext())


@pytest.mark.parametrize(
    ("finished", "options", "aborted"),
    [
        (True, {}, 0),
        (True, {"ended": False}, 1),
        (True, {"stop": "broken"}, 1),
        (False, {}, 1),
        (True, {"cells": 2}, 1),
    ],
)
def test_an_incomplete_run_gets_an_aborted_error(tmp_path, finished, options, aborted):
    cell = b.cell()
    tree = write_junit(
        b.run([cell], b.attempt_events(cell, "passed", finished=finished), **options), tmp_path
    )
    assert len(tree.xpath("//error[@type='aborted']")) == int(tree.getroot().get("errors")) == aborted


@seeded
@given(texts(), st.binary(max_size=40))
def test_any_text_anywhere_leaves_the_verdicts_readable(tmp_path_factory, text, log):
    folder = tmp_path_factory.mktemp("run")
    (folder / "a.log").write_bytes(log)
    red, flaky, skipped = (b.cell(id=f"{text}{n}", suite=text, rules=()) for n in range(3))
    failure = b.attempt(
        "failed",
        cause=b.cause(text, type=text, code=text),
        log="a.log",
        node=text,
        notes=(text,),
        leaks=(Leak(kind="shm", detail=text),),
    )
    skip = events.CellSkipped(cell=skipped.key, reason=text)
    run_events = (b.attempt_events(red, failure, failure), b.attempt_events(flaky, failure, "passed"), skip)
    write_reports(b.run([red, flaky, skipped], *run_events), folder)
    (suite,) = junitparser.JUnitXml.fromfile(str(folder / "junit.xml"))
    assert [[type(result).__name__ for result in case.result] for case in suite] == [
        ["Failure"],
        [],
        ["Skipped"],
    ]


def test_ids_that_escape_to_the_same_text_stay_two_cases(tmp_path):
    tree = write_junit(b.run([b.cell(id="a\n"), b.cell(id="a\\n")]), tmp_path)
    assert tree.xpath("//testcase[@classname='demo']/@name") == ["a\\n", "a\\n (2)"]


@pytest.mark.parametrize("filler", [b"noise", b"&<\0\xff"])
@pytest.mark.parametrize("before", [0, 300, 3000, 5700, 6000])
def test_a_long_log_keeps_its_head_its_cause_and_its_tail(tmp_path, filler, before):
    noise = [filler * 10 + b"\n"] * 6000
    log = b"".join([b"HEAD\n", *noise[:before], b"FRAME\nCAUSE\n", *noise[before:], b"TAIL\n"])
    output = write_junit(failing_run(tmp_path, log, line=before + 3), tmp_path).find(".//system-out")
    assert output.text.startswith("HEAD\n") and output.text.endswith("TAIL\n")
    assert output.text.count("FRAME\nCAUSE\n") == 1 and "bytes left out" in output.text
    assert len(etree.tostring(output)) < 33 * 1024


def test_many_failures_share_the_log_budget(tmp_path):
    tree = write_junit(failing_run(tmp_path, b"noise\n" * 10_000, count=1000), tmp_path)
    assert len(tree.xpath("//system-out")) == 1000
    assert (tmp_path / "junit.xml").stat().st_size < 15e6


def test_a_huge_message_is_cut_but_the_rerun_command_is_not(tmp_path):
    cell = b.cell({"vars.n": "x" * 5000})
    run = b.run([cell], b.attempt_events(cell, b.attempt("failed", cause=b.cause("<" * 10**6))))
    failure = write_junit(run, tmp_path).find(".//failure")
    assert len(etree.tostring(failure)) < 7_000 + 2 * len(cell.id)
    assert failure.text.endswith(f"--cell {cell.id}")
    assert failure.text.count(f"--cell {cell.id}") == 2


def test_a_log_cannot_attach_or_link_to_an_outside_file(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    run = failing_run(folder, b"[[ATTACHMENT|/some/file]]")
    assert "[[ATTACHMENT|" not in write_junit(run, folder).findtext(".//system-out")
    (folder / "a.log").rename(tmp_path / "private")
    (folder / "a.log").symlink_to(tmp_path / "private")
    assert write_junit(run, folder).find(".//system-out") is None


def test_over_5000_cases_take_more_files_and_the_red_ones_are_in_the_first(tmp_path):
    cells = [b.cell({"vars.n": n}) for n in range(5000)]
    first = write_junit(b.run(cells, b.attempt_events(cells[-1], "failed"), ended=False), tmp_path).getroot()
    assert [first.get(key) for key in ("tests", "failures", "errors")] == ["5000", "1", "1"]
    assert etree.parse(tmp_path / "junit-2.xml").getroot().get("tests") == "1"
    write_junit(b.run(cells, *(b.attempt_events(cell, "passed") for cell in cells)), tmp_path)
    assert not (tmp_path / "junit-2.xml").exists()


def test_a_file_that_would_be_too_large_is_split(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MAX_BYTES", 3000)
    write_reports(sample, tmp_path)
    files = list(tmp_path.glob("junit*.xml"))
    assert max(file.stat().st_size for file in files) < 3000
    assert sum(len(etree.parse(file).xpath("//testcase")) for file in files) == 15
