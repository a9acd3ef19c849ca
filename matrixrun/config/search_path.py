"""The search path for suites and config groups. `--help` uses it, so it imports neither Hydra nor YAML."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from matrixrun.core.errors import ConfigError

SUFFIXES = (".yaml", ".yml")
_GROUP_FOLDERS = ("model", "parallel", "engine", "workload", "cluster", "known_issues")
_PACKAGE = Path(__file__).resolve().parent.parent
PACKAGED_DIR = _PACKAGE / "packaged" if (_PACKAGE / "packaged").is_dir() else _PACKAGE.parent


def conf_dirs(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    """Return the folders that hold config groups: the user's first, the packaged one last."""
    roots = _resolve_config_dirs(config_dirs, cwd)
    folders = [root / "conf" if (root / "conf").is_dir() else root for root in roots]
    return _search_path([*folders, cwd / "conf"], PACKAGED_DIR / "conf")


def suite_dirs(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    """Return the folders that hold suites, in the same order."""
    names = ("suites", "suite", "conf/suites", "conf/suite")
    folders: list[Path] = []
    for root in _resolve_config_dirs(config_dirs, cwd):
        suite_folders = [root / name for name in names if (root / name).is_dir()]
        # `--config-dir project/conf` and `project/suites` both select the project's suites.
        folders += suite_folders or ([root.parent / "suites"] if root.name in ("conf", "suites") else [])
    return _search_path([*folders, *(cwd / name for name in names)], PACKAGED_DIR / "suites")


def list_options(config_dirs: Sequence[Path], cwd: Path) -> dict[str, list[str]]:
    """Return the names of the suites, and of each group's options."""
    confs = conf_dirs(config_dirs, cwd)
    groups = {group: list(find_yaml_files([conf / group for conf in confs])) for group in _GROUP_FOLDERS}
    return {"suite": list(find_yaml_files(suite_dirs(config_dirs, cwd))), **groups}


def find_yaml_files(folders: Iterable[Path]) -> dict[str, Path]:
    """Return the YAML files by name, skipping those that start with `_` or a dot. The first folder wins."""
    found: dict[str, Path] = {}
    for folder in folders:
        for parent, subfolders, files in os.walk(folder):
            subfolders[:] = [name for name in subfolders if name[0] not in "._"]
            for path in (Path(parent, name) for name in sorted(files) if name[0] not in "._"):
                if path.suffix.lower() in SUFFIXES:
                    found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
    return dict(sorted(found.items()))


def _resolve_config_dirs(config_dirs: Sequence[Path], cwd: Path) -> list[Path]:
    for folder in config_dirs:
        if not (cwd / folder).is_dir():
            raise ConfigError(f"--config-dir {folder}", "there is no such folder")
    return [(cwd / folder).resolve() for folder in config_dirs]


def _search_path(folders: Iterable[Path], packaged: Path) -> list[Path]:
    # In a checkout, the working folder's files are the packaged ones. They go last, as in a wheel.
    found = dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir())
    return [*(folder for folder in found if folder != packaged), packaged]
