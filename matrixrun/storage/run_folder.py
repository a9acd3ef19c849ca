"""Creates, opens and locks a run's folder, and writes its files atomically."""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrixrun.core import shell
from matrixrun.core.errors import ConfigError, RunError
from matrixrun.core.files import atomic_write, try_lock

JOURNAL = "events.jsonl"


@contextlib.contextmanager
def create_folder(dir: str | None, cwd: Path, option: str = "reports.dir=") -> Iterator[Path]:
    """Create and lock a new run's folder: `dir`, which must be new or empty, or else one under reports/."""
    where = f"{option}{dir}"
    folder = cwd / ("reports" if dir is None else os.path.expanduser(dir))  # noqa: PTH111, Path's raises on ~x
    try:
        if dir is not None and folder.is_file():
            raise ConfigError(where, "this is a file", "name a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        folder = (_create_timestamped(folder) if dir is None else folder).resolve()
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise RunError(f"{write_error(folder, error)}\n  choose another folder with {option[:-1]}") from error
    with locked_folder(folder, where):
        if dir is None:
            _update_latest_link(folder)
        elif (folder / JOURNAL).exists():
            hint = "name a new or empty folder, or continue that run with matrixrun resume FOLDER"
            raise ConfigError(where, "this folder holds an earlier run", hint)
        elif entry := next(folder.iterdir(), None):
            problem = f"this folder is not empty: it holds {entry.name!r}"
            raise ConfigError(where, problem, "name a new or empty folder")
        yield folder


@contextlib.contextmanager
def open_folder(path: Path | str) -> Iterator[Path]:
    """Lock an existing run's folder. Resolves symlinks first, since another run may repoint `latest`."""
    folder = Path(os.path.realpath(path))
    try:
        if not folder.exists():
            has_latest = Path("reports/latest").exists()
            hint = "the last run is reports/latest" if has_latest else "no run has been made in this folder"
            raise ConfigError(str(path), "there is no such folder", hint)
        if (folder / "audit.json").is_file():
            raise ConfigError(str(path), "this is an audit's folder", "name a run's folder beside it")
        if not (folder / JOURNAL).is_file():
            latest = Path(path, "latest")
            suggestion = f"did you mean {shell.quote(str(latest))}?" if (latest / JOURNAL).is_file() else None
            raise ConfigError(str(path), f"this is not a run's folder: it has no {JOURNAL}", suggestion)
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from error
    with locked_folder(folder, str(path)):
        yield folder


def write_file(path: Path, parts: Iterable[bytes]) -> None:
    """Replace the file atomically, or raise RunError and leave it unchanged. Hold the folder's lock first."""
    try:
        with atomic_write(path, sole_writer=True) as file:
            file.writelines(parts)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> RunError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(
            f"cannot write {path}: the disk is full ({error.strerror}). Earlier results are kept."
        )
    return RunError(f"cannot write {path}: {error.strerror}")


def _create_timestamped(parent: Path) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    while True:
        folder = parent / next(names)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def _update_latest_link(folder: Path) -> None:
    link = folder.with_name(f".latest-{folder.name}")
    try:
        link.symlink_to(folder.name)
        link.replace(folder.with_name("latest"))
    except OSError:
        # The link is only a convenience. Symlinks may be unsupported, or `latest` may be a real folder.
        with contextlib.suppress(OSError):
            link.unlink()


@contextlib.contextmanager
def locked_folder(folder: Path, where: str) -> Iterator[None]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    except OSError as error:
        raise RunError(f"cannot open {folder}: {error.strerror}") from error
    try:
        if not try_lock(descriptor):
            raise ConfigError(where, "this folder is in use by another matrixrun")
        yield
    finally:
        os.close(descriptor)
