"""The search path for suites and config groups. `--help` uses it, so it imports neither Hydra nor YAML."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from matrixrun.config import plugins
from matrixrun.core.errors import ConfigError

SUFFIXES = (".yaml", ".yml")
_GROUP_FOLDERS = ("model", "parallel", "engine", "workload", "cluster", "known_issues")
_OTHER_FOLDERS = ("suite", "suites", "causes", "hydra")
_PACKAGE = Path(__file__).resolve().parent.parent
IS_INSTALLED = (_PACKAGE / "packaged").is_dir()  # Otherwise this is a checkout.
PACKAGED_DIR = _PACKAGE / "packaged" if IS_INSTALLED else _PACKAGE.parent


def is_packaged(where: str) -> bool:
    """Return whether a `file:line` is in one of matrixrun's own config groups or suites."""
    return any(Path(where).absolute().is_relative_to(PACKAGED_DIR / name) for name in ("conf", "suites"))


def conf_dirs(config_dirs: Sequence[Path], cwd: Path, added: Sequence[Path] = ()) -> list[Path]:
    """Return the folders that hold config groups: the user's, those `added` by plugins, the packaged one."""
    given, extra = (
        [root / "conf" if (root / "conf").is_dir() else root for root in roots]
        for roots in (_resolve_config_dirs(config_dirs, cwd), added)
    )
    return _search_path([*given, cwd / "conf", *extra], PACKAGED_DIR / "conf")


def suite_dirs(config_dirs: Sequence[Path], cwd: Path, added: Sequence[Path] = ()) -> list[Path]:
    """Return the folders that hold suites, in the same order."""
    names = ("suites", "suite", "conf/suites", "conf/suite")

    def folders(roots: Iterable[Path]) -> Iterator[Path]:
        for root in roots:
            found = [root / name for name in names if (root / name).is_dir()]
            # `--config-dir project/conf` and `project/suites` both select the project's suites.
            yield from found or ([root.parent / "suites"] if root.name in ("conf", "suites") else [])

    given = folders(_resolve_config_dirs(config_dirs, cwd))
    return _search_path([*given, *(cwd / name for name in names), *folders(added)], PACKAGED_DIR / "suites")


def primary_files(folders: Iterable[Path]) -> list[Path]:
    paths = (folder / f"matrixrun{suffix}" for folder in folders for suffix in SUFFIXES)
    return [path for path in paths if path.is_file()]


def list_groups(folders: Iterable[Path]) -> list[str]:
    """Return the built-in groups, and then every other folder that holds options."""
    found = {
        path.parent.name for conf in folders for suffix in SUFFIXES for path in conf.glob(f"*/*{suffix}")
    }
    own = {name for name in found if name[0] not in "._"} - {*_GROUP_FOLDERS, *_OTHER_FOLDERS}
    return [*_GROUP_FOLDERS, *sorted(own)]


def list_options(config_dirs: Sequence[Path], cwd: Path) -> dict[str, list[str]]:
    """Return the names of the suites, and of each group's options. No code of the project is run."""
    added = []
    with contextlib.suppress(ConfigError):  # Help is also needed while the config is broken.
        added = [*plugins.read_searchpath(primary_files(conf_dirs(config_dirs, cwd)), cwd)]
        added += plugins.import_plugins(None)
    confs = conf_dirs(config_dirs, cwd, added)
    groups = {group: list(find_yaml_files([conf / group for conf in confs])) for group in list_groups(confs)}
    return {"suite": list(find_yaml_files(suite_dirs(config_dirs, cwd, added))), **groups}


def find_yaml_files(folders: Iterable[Path], hidden: str = "._") -> dict[str, Path]:
    """Return the YAML files by name, except those that start with a `hidden` character. The first wins."""
    found: dict[str, Path] = {}
    for folder in folders:
        for parent, subfolders, files in os.walk(folder):
            subfolders[:] = [name for name in subfolders if name[0] not in hidden]
            for path in (Path(parent, name) for name in sorted(files) if name[0] not in hidden):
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
