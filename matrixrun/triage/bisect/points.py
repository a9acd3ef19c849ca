"""Turns `--good` and `--bad` into the points to search: commits, releases, or one changed package each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from matrixrun.core.errors import ConfigError
from matrixrun.triage.bisect import repository
from matrixrun.triage.bisect.releases import Index

GOOD_PACKAGES = "the good versions"


@dataclass(frozen=True, kw_only=True)
class Point:
    """One state of the code at which the cell can be tried."""

    name: str  # A commit's full hash, a version, or `NAME==VERSION` in a search of several packages.
    title: str  # For people.
    commit: str | None = None
    packages: Mapping[str, str] = field(default_factory=dict)  # The versions to install.
    package: str | None = None  # The one that differs from the point before.


def commit_points(root: Path, good: str, bad: str, log: Callable[[str], None]) -> list[Point]:
    first = repository.resolve(root, good, f"--good {good}")
    last = repository.resolve(root, bad, f"--bad {bad}")
    base = repository.merge_base(root, first, last)
    if first == last:
        raise ConfigError(f"--good {good}", "this is the same commit as --bad")
    if base is None:
        raise ConfigError(f"--good {good}", f"it has no history in common with {bad}")
    if base == last:
        raise ConfigError(f"--good {good}", f"it comes after {bad}", "are --good and --bad swapped?")
    if base != first:
        log(f"{good} is on another branch, so the good end is {base[:10]}, where that branch starts.")
    return [
        Point(name=commit, title=f"{commit[:10]} {subject}", commit=commit)
        for commit, subject in repository.commits_between(root, base, last).items()
    ]


def release_points(index: Index, package: str, good: str, bad: str) -> list[Point]:
    name = _package_name(package, f"--package {package}")
    if _version(good, f"--good {good}") == _version(bad, f"--bad {bad}"):
        raise ConfigError(f"--good {good}", "this is the same release as --bad")
    for flag, version in (("--good", good), ("--bad", bad)):
        if not index.newest(f"{name}=={version}"):
            newest = index.newest(name)
            hint = f"its newest is {newest}" if newest else "uv finds no package of this name"
            raise ConfigError(f"{flag} {version}", f"{name} has no such release for this Python", hint)
    return [
        Point(name=version, title=f"{name} {version}", packages={name: version}, package=name)
        for version in (good, *index.releases_between(name, good, bad), bad)
    ]


def package_points(good: str, bad: str) -> list[Point]:
    """Return the points from one list of versions to another, each with one more package changed."""
    old, new = _parse_versions(good, "--good"), _parse_versions(bad, "--bad")
    if added := sorted(new.keys() - old.keys()):
        raise ConfigError("--good", f"it has no version of {added[0]}, and a trial cannot remove a package")
    points = [Point(name=GOOD_PACKAGES, title=GOOD_PACKAGES, packages=old)]
    for name in sorted(name for name in old if old[name] != new.get(name)):
        points.append(_with_version(points[-1], name, new.get(name)))
    if len(points) == 1:
        raise ConfigError("--good", "these are the same versions as those of --bad")
    return points


def points_within(index: Index, before: Point, after: Point) -> list[Point]:
    """Return a point for each release that the step from `before` to `after` passes over."""
    if (name := after.package) is None or name not in after.packages:
        return []
    releases = index.releases_between(name, before.packages[name], after.packages[name])
    return [_with_version(before, name, release) for release in releases]


def _with_version(point: Point, name: str, version: str | None) -> Point:
    others = {other: pinned for other, pinned in point.packages.items() if other != name}
    if version is None:
        return Point(name=f"without {name}", title=f"without {name}", packages=others, package=name)
    packages = {**others, name: version}
    return Point(name=f"{name}=={version}", title=f"{name} {version}", packages=packages, package=name)


def _parse_versions(text: str, flag: str) -> dict[str, str]:
    versions = {}
    for entry in filter(None, (entry.strip() for entry in text.split(","))):
        name, equals, version = (part.strip() for part in entry.partition("=="))
        if not equals:
            raise ConfigError(flag, f"{entry!r} is not NAME==VERSION")
        _version(version, f"{flag} {entry}")
        versions[_package_name(name, f"{flag} {entry}")] = version
    return versions


def _package_name(text: str, where: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName as error:
        raise ConfigError(where, "this is not a package's name") from error


def _version(text: str, where: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise ConfigError(where, "this is not a version") from error
