"""Finds the folders that `hydra.searchpath` and Hydra's plugins add, and imports the plugins."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matrixrun.core.errors import ConfigError

if TYPE_CHECKING:
    from matrixrun.config.source_value import SourceValue

SEARCHPATH = "hydra.searchpath"
_NAMESPACE = "hydra_plugins"
# matrixrun is its own launcher and sweeper, and these plugins import large libraries.
_UNUSED_PLUGINS = ("_launcher", "_sweeper")


def read_searchpath(
    primary_files: Sequence[Path], cwd: Path, override: "SourceValue | None" = None
) -> list[Path]:
    """Return the folders of `hydra.searchpath`, from the override or else the first file that sets it."""
    node = override or next(filter(None, (_searchpath_in(path, cwd) for path in primary_files)), None)
    if node is None:
        return []
    from matrixrun.config.interpolation import Deferred, Resolver, RunContext
    from matrixrun.config.value_types import TEXT, list_of

    entries = Resolver({}, {}, RunContext(cwd)).resolve(Deferred(node, SEARCHPATH, list_of(TEXT)))
    return [_require_folder(entry, node.where, cwd) for entry in entries]


def _searchpath_in(path: Path, cwd: Path) -> "SourceValue | None":
    # `--help` asks too, and should not import YAML for a file that lacks the key. UTF-16 adds the NULs.
    with contextlib.suppress(OSError):
        if b"searchpath" not in path.read_bytes().replace(b"\0", b""):
            return None
    from matrixrun.config.layer import flatten
    from matrixrun.config.yaml_reader import read_yaml

    name = os.path.relpath(path, cwd.resolve()) if path.is_relative_to(cwd.resolve()) else str(path)
    return flatten(read_yaml(path, name).root.entries("a config file")).get(SEARCHPATH)


def _require_folder(entry: str, where: str, cwd: Path) -> Path:
    scheme, _, name = entry.rpartition("://")
    if scheme not in ("", "file", "pkg"):
        raise ConfigError(
            where, f"{entry} is neither a folder nor a package", "write file://DIR or pkg://NAME"
        )
    if folder := _locate(entry, cwd):
        return folder
    if scheme == "pkg":
        raise ConfigError(where, f"the package {name} cannot be imported", f"install it for {sys.executable}")
    raise ConfigError(where, f"there is no folder {name!r}", f"the working folder is {cwd}")


def import_plugins(project: Path | None) -> list[Path]:
    """Import the installed plugins and the project's, which may register resolvers. Return their folders."""
    is_local = project is not None and (project / _NAMESPACE).is_dir() and str(project) not in sys.path
    if is_local:
        sys.path.append(str(project))
    try:
        spec = importlib.util.find_spec(_NAMESPACE)
        modules = list(_import_modules(_NAMESPACE, spec.submodule_search_locations or ())) if spec else []
    finally:
        if is_local:
            sys.path.remove(str(project))
    if not modules:
        return []
    from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
    from hydra.plugins.search_path_plugin import SearchPathPlugin

    search_path = ConfigSearchPathImpl()
    for plugin in SearchPathPlugin.__subclasses__():
        if plugin.__module__ in modules and not inspect.isabstract(plugin):
            plugin().manipulate_search_path(search_path)
    # A plugin may be meant for another Hydra app, so a folder that it lacks is not an error.
    found = (_locate(str(element.path), project or Path.cwd()) for element in search_path.get_path())
    return [folder for folder in found if folder]


def _import_modules(package: str, folders: Iterable[str]) -> Iterator[str]:
    for module in pkgutil.iter_modules(list(folders)):
        if module.name.startswith("_") or module.name.endswith(_UNUSED_PLUGINS):
            continue
        name = f"{package}.{module.name}"
        try:
            imported = importlib.import_module(name)
        except Exception as error:
            raise ConfigError(
                name, f"this plugin cannot be imported: {type(error).__name__}: {error}"
            ) from None
        yield name
        yield from _import_modules(name, getattr(imported, "__path__", ()))


def _locate(entry: str, cwd: Path) -> Path | None:
    scheme, _, name = entry.rpartition("://")
    folders = [cwd / Path(name).expanduser()]
    if scheme == "pkg":
        top, *inner = name.replace("/", ".").split(".")
        # Only the top-level package is looked up, so that no code of it is run.
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        folders = [Path(path, *inner) for path in (spec and spec.submodule_search_locations) or ()]
    return next((folder.resolve() for folder in folders if folder.is_dir()), None)
