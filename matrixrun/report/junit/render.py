"""Writes junit.xml in a form that Jenkins's schema accepts and common CI systems read the same way.

junit-xml builds the elements, but ElementTree writes them: junit-xml's own output fails the schema, and a
lone surrogate breaks it.
"""

import dataclasses
import datetime
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matrixrun.report.describe import JudgedCells
from matrixrun.report.junit.cases import JUnitCase, build_cases
from matrixrun.report.text import printable
from matrixrun.results.run import Run

MAX_CASES = 5000  # Buildkite refuses a file with more.
MAX_BYTES = 24_000_000  # GitLab refuses one of 30 MB.


def render_junit(run: Run, judged: JudgedCells, folder: Path) -> Iterator[bytes]:
    """Yield the contents of junit.xml, then of junit-2.xml and so on if one file would be too large."""
    return render_cases(run, build_cases(run, judged, folder))


def render_cases(run: Run, all_cases: Iterable[JUnitCase]) -> Iterator[bytes]:
    cases = list(_deduplicate_names(all_cases))
    if len(cases) > MAX_CASES or sum(case.size for case in cases) > MAX_BYTES:
        # A CI job may read only junit.xml, so red cases go first, led by the last one (`aborted`).
        red = [case for case in cases if case.red]
        cases = red[-1:] + red[:-1] + [case for case in cases if not case.red]
    for batch in _split_into_files(cases):
        yield _render_document(run, batch)


def junit_name(number: int) -> str:
    return "junit.xml" if number == 1 else f"junit-{number}.xml"


def _deduplicate_names(cases: Iterable[JUnitCase]) -> Iterator[JUnitCase]:
    """Number repeated names. Escaping can make two ids equal, and CI systems keep only one such case."""
    seen = set()
    for case in cases:
        suite, name, copy = printable(case.suite), case.name, 1
        while (suite, name) in seen:
            copy += 1
            name = f"{case.name} ({copy})"
        seen.add((suite, name))
        yield case if copy == 1 else dataclasses.replace(case, name=name)


def _split_into_files(cases: list[JUnitCase]) -> Iterator[list[JUnitCase]]:
    batch: list[JUnitCase] = []
    total = 0
    for case in cases:
        size = case.size
        if len(batch) == MAX_CASES or (batch and total + size > MAX_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(case)
        total += size
    yield batch


def _render_document(run: Run, cases: list[JUnitCase]) -> bytes:
    by_suite: dict[str, list[JUnitCase]] = {}
    for case in cases:
        by_suite.setdefault(case.suite, []).append(case)
    root = ET.Element("testsuites", name="matrixrun")
    root.extend([_suite_element(run, name, members) for name, members in by_suite.items()])
    for attribute in ("tests", "failures", "errors"):
        root.set(attribute, str(sum(int(suite.attrib[attribute]) for suite in root)))
    root.set("time", _total_time(cases))
    ET.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ET.tostring(root, encoding="unicode")}\n'.encode()


def _suite_element(run: Run, name: str, cases: list[JUnitCase]) -> ET.Element:
    from junit_xml import TestSuite

    started = datetime.datetime.fromtimestamp(run.started.time, datetime.UTC)
    suite: ET.Element = TestSuite(
        printable(name),
        [_test_case(case) for case in cases],
        timestamp=started.strftime("%Y-%m-%dT%H:%M:%SZ"),
        file=_suite_file(run, name),
        # Jenkins's schema allows properties only on a suite, so each is named after its case.
        properties={f"{case.name}:{key}": value for case in cases for key, value in case.properties},
    ).build_xml_doc()
    del suite.attrib["disabled"]
    suite.set("time", _total_time(cases))
    for element, case in zip(suite.findall("testcase"), cases, strict=True):
        element.set("time", f"{case.seconds:.3f}")
        for skipped in element.findall("skipped"):
            del skipped.attrib["type"]
        # Follow Maven Surefire's element order: the verdict, the retries, the output.
        for position, retry in enumerate(case.retries, 1 if case.outcome else 0):
            child = ET.Element(retry.tag, type=retry.type, message=retry.message)
            ET.SubElement(child, "stackTrace").text = retry.body
            element.insert(position, child)
    return suite


def _test_case(case: JUnitCase) -> Any:
    from junit_xml import TestCase

    test_case = TestCase(case.name, classname=printable(case.suite), stdout=case.output)
    if outcome := case.outcome:
        if outcome.tag == "skipped":
            test_case.add_skipped_info(outcome.message, outcome.body)
        else:
            add = test_case.add_error_info if outcome.tag == "error" else test_case.add_failure_info
            add(outcome.message, outcome.body, outcome.type)
    return test_case


def _suite_file(run: Run, suite: str) -> str | None:
    """Return the suite's path, relative to the run's working folder if possible, as CI annotations need."""
    file = next((known.file for known in run.started.suites if known.name == suite), "")
    return printable(file.removeprefix(f"{run.started.folder}/")) or None


def _total_time(cases: list[JUnitCase]) -> str:
    return f"{sum(round(case.seconds, 3) for case in cases):.3f}"
