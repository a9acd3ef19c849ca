"""A part: one process tree of an attempt, on one node. Most attempts have one."""

from dataclasses import dataclass

MAIN_ROLE = "main"  # The role of a cell that names none.


@dataclass(frozen=True, kw_only=True)
class Part:
    """Where one process tree of an attempt runs. The journal stores these field names."""

    role: str = MAIN_ROLE
    rank: int = 0  # Which of its role's nodes it is on, from 0.
    node: str
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.role} on {self.node}"
