"""Lists a git repository's commits, and makes checkouts of them. Nothing is written to the repository."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from matrixrun.core.errors import ConfigError
from matrixrun.node.checkouts import git

_SUBMODULE_MODE = "160000"
_MAX_COPIED_BYTES = 64 * 2**20
# A folder that holds one of these is a virtual environment, a run's folder or a cache.
_GENERATED_MARKERS = ("pyvenv.cfg", "conda-meta", "events.jsonl", "CACHEDIR.TAG")


def find_root(folder: Path, where: str) -> Path:
    """Return the top folder of the repository that holds `folder`."""
    if not folder.is_dir():
        raise ConfigError(where, "there is no such folder")
    try:
        return Path(git(folder, "rev-parse", "--show-toplevel").removesuffix("\n"))
    except FileNotFoundError as error:
        raise ConfigError("bisect", "searching commits needs git, which is not installed") from error
    except subprocess.CalledProcessError as error:
        hint = "name a repository with --repo DIR, or a package with --package NAME"
        raise ConfigError(where, f"{folder}: {_message(error)}", hint) from error


def resolve(root: Path, name: str, where: str) -> str:
    """Return the full hash of a commit, a branch or a tag."""
    try:
        return git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except subprocess.CalledProcessError as error:
        hint = "for the releases of a package, add --package NAME"
        if git(root, "rev-parse", "--is-shallow-repository").strip() == "true":
            hint = "this clone is shallow: get its history with git fetch --unshallow"
        raise ConfigError(where, f"{root} has no such commit", hint) from error


def merge_base(root: Path, first: str, second: str) -> str | None:
    try:
        return git(root, "merge-base", first, second).strip()
    except subprocess.CalledProcessError:
        return None


def commits_between(root: Path, good: str, bad: str) -> dict[str, str]:
    """Return the subject of each commit from `good` to `bad`, by first parents where those lead to `good`.

    A merged branch is one step, since its commits have seldom been tested one by one.
    """
    log = ("log", "-z", "--no-show-signature", "--format=%H %P%n%s")
    entries = git(root, *log, "--ancestry-path", f"{good}..{bad}", "--") + git(root, *log, "-1", good, "--")
    parents, subjects = {}, {}
    for entry in filter(None, entries.split("\0")):
        hashes, _, subject = entry.partition("\n")
        commit, *others = hashes.split()
        parents[commit], subjects[commit] = others, subject
    path = [bad]
    while path[-1] != good:
        path.append(next(parent for parent in parents[path[-1]] if parent in parents))
    return {commit: subjects[commit] for commit in reversed(path)}


def parents_of(root: Path, commit: str) -> list[str]:
    return git(root, "rev-parse", f"{commit}^@").split()


def check_out(root: Path, commit: str, target: Path) -> None:
    """Make a checkout of the commit, with the submodules that the repository has fetched.

    `git worktree` would register the checkout in the repository. A shared clone only reads its objects, and
    has the tags from which a build takes its version.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        git(target.parent, "clone", "--quiet", "--shared", "--no-checkout", "--", str(root), str(target))
        for number, url in enumerate(_promisor_urls(root)):
            git(target, "config", f"remote.promisor{number}.url", url)
            git(target, "config", f"remote.promisor{number}.promisor", "true")
        git(target, "checkout", "--quiet", "--detach", commit)
    except subprocess.CalledProcessError as error:
        raise ConfigError(str(root), f"cannot check out {commit}: {_message(error)}") from error
    # git's checkout succeeds even if it cannot read a file's content.
    if missing := git(target, "ls-files", "--deleted", "-z").partition("\0")[0]:
        raise ConfigError(str(root), f"cannot check out {commit}: the repository lacks the file {missing}")
    for entry in git(target, "ls-files", "--stage", "-z").split("\0"):
        description, _, path = entry.partition("\t")
        if description.startswith(_SUBMODULE_MODE) and (root / path / ".git").exists():
            check_out(root / path, description.split()[1], target / path)


def _promisor_urls(root: Path) -> list[str]:
    """Return where a partial clone, such as one with `--filter=blob:none`, fetches its missing files."""
    return [
        git(root, "remote", "get-url", name).strip()
        for name in git(root, "remote").split()
        if git(root, "config", "--type=bool", "--default=false", f"remote.{name}.promisor").strip() == "true"
    ]


def untracked_files(root: Path, left_out: list[Path]) -> Iterator[Path]:
    """Yield the files that git neither tracks nor ignores, except for generated ones."""
    for name in git(root, "ls-files", "--others", "--exclude-standard", "-z").split("\0"):
        path = root / name
        folders = [root / parent for parent in Path(name).parents[:-1]]
        if path.is_file() and not any(folder in left_out or _is_generated(folder) for folder in folders):
            yield path


def _is_generated(folder: Path) -> bool:
    return folder.name == "__pycache__" or any((folder / name).exists() for name in _GENERATED_MARKERS)


def provide(source: Path, target: Path) -> None:
    """Put a file or a folder of the user's into a checkout that lacks it."""
    if target.exists() or target.is_symlink() or any(parent.is_file() for parent in target.parents):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # A cell may write to a file, and through a link that would change the user's own.
    if source.is_file() and source.stat().st_size <= _MAX_COPIED_BYTES:
        shutil.copy(source, target)
    else:
        target.symlink_to(source)


def _message(error: subprocess.CalledProcessError) -> str:
    return " ".join(error.stderr.removeprefix("fatal: ").split())
