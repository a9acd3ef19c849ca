"""junit.xml, in a shape that Jenkins's schema accepts and every common CI system reads alike.

junit-xml builds the elements. Its own writer is not used: what it writes fails the schema, and one
stray surrogate breaks the file.
"""

import dataclasses
import datetime
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matrixrun.judge.run import Run
from matrixrun.report.account import Judged
from matrixrun.report.junit_cases import Case, cases_of
from matrixrun.report.text import printable

MAX_CASES = 5000  # Buildkite refuses a file with more.
MAX_BYTES = 24_000_000  # GitLab refuses one of 30 MB.


def render_junit(run: Run, judged: Judged, folder: Path) -> Iterator[bytes]:
    """The contents of junit.xml, then of junit-2.xml and so on where one file would be too large."""
    return render_cases(run, cases_of(run, judged, folder))


def render_cases(run: Run, given: Iterable[Case]) -> Iterator[bytes]:
    cases = list(_named_uniquely(given))
    if len(cases) > MAX_CASES or sum(case.size for case in cases) > MAX_BYTES:
        # A CI that was told only of junit.xml must still see red. `aborted` is last, and goes first.
        red = [case for case in cases if case.red]
        cases = red[-1:] + red[:-1] + [case for case in cases if not case.red]
    for batch in _batches(cases):
        yield _document(run, batch)


def junit_name(number: int) -> str:
    return "junit.xml" if number == 1 else f"junit-{number}.xml"


def _named_uniquely(cases: Iterable[Case]) -> Iterator[Case]:
    """Escaping can give two ids one name, and consumers silently keep only one case of a name."""
    seen = set()
    for case in cases:
        suite, name, copy = printable(case.suite), case.name, 1
        while (suite, name) in seen:
            copy += 1
            name = f"{case.name} ({copy})"
        seen.add((suite, name))
        yield case if copy == 1 else dataclasses.replace(case, name=name)


def _batches(cases: list[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    total = 0
    for case in cases:
        size = case.size
        if len(batch) == MAX_CASES or (batch and total + size > MAX_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(case)
        total += size
    yield batch


def _document(run: Run, cases: list[Case]) -> bytes:
    by_suite: dict[str, list[Case]] = {}
    for case in cases:
        by_suite.setdefault(case.suite, []).append(case)
    root = ET.Element("testsuites", name="matrixrun")
    root.extend([_suite(run, name, members) for name, members in by_suite.items()])
    for count in ("tests", "failures", "errors"):
        root.set(count, str(sum(int(suite.attrib[count]) for suite in root)))
    root.set("time", _time(cases))
    ET.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ET.tostring(root, encoding="unicode")}\n'.encode()


def _suite(run: Run, name: str, cases: list[Case]) -> ET.Element:
    from junit_xml import TestSuite

    started = datetime.datetime.fromtimestamp(run.started.time, datetime.UTC)
    suite: ET.Element = TestSuite(
        printable(name),
        [_test_case(case) for case in cases],
        timestamp=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
        file=_file(run, name),
    ).build_xml_doc()
    del suite.attrib["disabled"]
    suite.set("time", _time(cases))
    for element, case in zip(suite.findall("testcase"), cases, strict=True):
        element.set("time", f"{case.seconds:.3f}")
        for skipped in element.findall("skipped"):
            del skipped.attrib["type"]
        # Surefire's order: the verdict, the retries, the output.
        for position, retry in enumerate(case.retries, 1 if case.outcome else 0):
            child = ET.Element(retry.tag, type=retry.type, message=retry.message)
            ET.SubElement(child, "stackTrace").text = retry.body
            element.insert(position, child)
    return suite


def _test_case(case: Case) -> Any:
    from junit_xml import TestCase

    built = TestCase(case.name, classname=printable(case.suite), stdout=case.output)
    if outcome := case.outcome:
        if outcome.tag == "skipped":
            built.add_skipped_info(outcome.message, outcome.body)
        else:
            add = built.add_error_info if outcome.tag == "error" else built.add_failure_info
            add(outcome.message, outcome.body, outcome.type)
    return built


def _file(run: Run, suite: str) -> str | None:
    """Relative to where the run started, if it is under there: annotations need a path in the repository."""
    file = next((each.file for each in run.started.suites if each.name == suite), "")
    return printable(file.removeprefix(f"{run.started.folder}/")) or None


def _time(cases: list[Case]) -> str:
    return f"{sum(round(case.seconds, 3) for case in cases):.3f}"
