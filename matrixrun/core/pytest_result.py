"""What a `pytest` cell records of its tests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matrixrun.core.cause import Cause

PLANNED = "planned"  # The entry of `pytest` in which planning describes the cell. It is not a key.
SEVERAL_FAILURES = "SeveralFailures"  # The type of an attempt's cause if its tests' errors differ.


@dataclass(frozen=True, kw_only=True)
class PytestResult:
    """How a test, or one of its subtests, ended. The journal stores these field names."""

    name: str  # The test's id.
    subtest: str | None = None  # The subtest's message and parameters.
    outcome: str  # passed, failed, skipped, xfailed, xpassed or not_run
    seconds: float = 0.0
    reason: str = ""  # Why it was skipped, or is expected to fail.
    causes: Sequence[Cause] = ()  # One for each error in its set-up, call and teardown.
    properties: Sequence[Sequence[str]] = ()  # The names and values that it gave to `record_property`.

    @property
    def title(self) -> str:
        return f"{self.name} {self.subtest}" if self.subtest else self.name


def causes_of(results: Iterable[PytestResult]) -> list[Cause]:
    return [cause for result in results for cause in result.causes]
