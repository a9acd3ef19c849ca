"""Where suites and groups are looked for. `--help` uses this, so it imports neither Hydra nor YAML."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from matrixrun.core.errors import ConfigError

SUFFIXES = (".yaml", ".yml")
_FOLDERS = ("model", "parallel", "engine", "workload", "cluster", "known_issues")
_PACKAGE = Path(__file__).resolve().parent.parent
PACKAGED = _PACKAGE / "packaged" if (_PACKAGE / "packaged").is_dir() else _PACKAGE.parent


def conf_dirs(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    """The folders that hold groups: the user's first, the packaged one last."""
    given = _given(config_dirs, cwd)
    folders = [root / "conf" if (root / "conf").is_dir() else root for root in given]
    return _existing([*folders, cwd / "conf"], PACKAGED / "conf")


def suite_dirs(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    names = ("suites", "suite", "conf/suites", "conf/suite")
    folders: list[Path] = []
    for root in _given(config_dirs, cwd):
        own = [root / name for name in names if (root / name).is_dir()]
        # Given `project/conf` or `project/suites`, the project's suites are meant.
        folders += own or ([root.parent / "suites"] if root.name in ("conf", "suites") else [])
    return _existing([*folders, *(cwd / name for name in names)], PACKAGED / "suites")


def list_options(config_dirs: Sequence[Path], cwd: Path) -> dict[str, list[str]]:
    """The names under `suite` and under each group."""
    confs = conf_dirs(config_dirs, cwd)
    groups = {group: list(options([conf / group for conf in confs])) for group in _FOLDERS}
    return {"suite": list(options(suite_dirs(config_dirs, cwd))), **groups}


def options(folders: Iterable[Path]) -> dict[str, Path]:
    """The files by name, sorted, the first folder winning, less those that start with `_` or a dot."""
    found: dict[str, Path] = {}
    for folder in folders:
        for parent, inner, files in os.walk(folder):
            inner[:] = [name for name in inner if name[0] not in "._"]
            for path in (Path(parent, name) for name in sorted(files) if name[0] not in "._"):
                if path.suffix.lower() in SUFFIXES:
                    found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
    return dict(sorted(found.items()))


def _given(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    for folder in config_dirs:
        if not (cwd / folder).is_dir():
            raise ConfigError(f"--config-dir {folder}", "there is no such folder")
    return [(cwd / folder).resolve() for folder in config_dirs]


def _existing(folders: Iterable[Path], packaged: Path) -> list[Path]:
    # In a checkout the working folder's are the packaged ones, and must behave as they do in a wheel.
    found = dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir())
    return [*(folder for folder in found if folder != packaged), packaged]
