"""What was installed where an attempt ran. The journal and the history store these field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

WORKING_FOLDER = "."


@dataclass(frozen=True, kw_only=True)
class Checkout:
    """The commit that some code comes from."""

    commit: str
    folder: str | None = None  # None for a package from a URL, which is not kept since it may hold a secret.
    modified: bool = False  # Whether a tracked file differs from the commit.


@dataclass(frozen=True, kw_only=True)
class Environment:
    """All the packages of an environment, and the commits of the code that is not a release."""

    packages: Mapping[str, str] = field(default_factory=dict)  # Versions by name, with that of `python`.
    # By a package's name, by an entry of `environment.paths`, or under WORKING_FOLDER.
    checkouts: Mapping[str, Checkout] = field(default_factory=dict)
