"""Which rows an attempt got right, in a form that is small enough for the journal and for a baseline."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One result for each distinct row. The journal stores these field names."""

    rows: str  # A hash of the distinct rows, in order.
    scorer: str
    sampling: str  # A hash of the parameters that can change an answer.
    count: int
    right: str  # One bit for each row, in Base64.

    @classmethod
    def of(cls, results: Sequence[bool], *, rows: str, scorer: str, sampling: str) -> "Scores":
        packed = bytearray((len(results) + 7) // 8)
        for position, is_right in enumerate(results):
            packed[position // 8] |= is_right << position % 8
        right = base64.b64encode(packed).decode()
        return cls(rows=rows, scorer=scorer, sampling=sampling, count=len(results), right=right)

    def results(self) -> list[bool]:
        """Return whether each distinct row is right. Raise ValueError if the stored bits are damaged."""
        packed = base64.b64decode(self.right, validate=True)
        if len(packed) != (self.count + 7) // 8:
            raise ValueError(f"the results of {self.count:,} rows cannot take {len(packed):,} bytes")
        return [bool(packed[position // 8] >> position % 8 & 1) for position in range(self.count)]

    def differs_from(self, other: "Scores") -> str | None:
        """Say why the results cannot be paired by position with the other's, or return None if they can."""
        if self.count != other.count:
            return f"other rows ({self.count:,} against {other.count:,})"
        if self.scorer != other.scorer:
            return f"another scorer ({self.scorer} against {other.scorer})"
        if self.rows != other.rows:
            return "other rows (as many, but with other prompts, expected answers or order)"
        return "other sampling parameters" if self.sampling != other.sampling else None
