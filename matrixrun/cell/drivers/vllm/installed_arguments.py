"""Lists the arguments that an installed vLLM takes, by reading its source.

Importing vLLM takes seconds and needs its own interpreter, while parsing a few of its files needs neither.
"""

import ast
import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ENGINE_FILE = "engine/arg_utils.py"
# Releases have kept the server's flags in different files.
_SERVER_FILES = ("entrypoints/launchers/cli_args.py", "entrypoints/openai/cli_args.py")


class InstalledVllm:
    """One copy of vLLM. A set of names is empty if its source is not laid out as expected."""

    def __init__(self, package: Path, import_path: Sequence[str]) -> None:
        self.package, self._import_path = package, import_path
        self._parse = functools.cache(_parse)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        """The keyword arguments of `vllm.LLM`, which passes those that it does not name to `EngineArgs`."""
        if not self._engine_fields:
            return frozenset()
        parameters = [
            parameter.arg
            for definition in self._classes("entrypoints/llm.py")
            for method in definition.body
            if definition.name == "LLM" and isinstance(method, ast.FunctionDef) and method.name == "__init__"
            for parameter in (*method.args.args[1:], *method.args.kwonlyargs)
        ]
        return frozenset([*parameters, *self._engine_fields])

    @functools.cached_property
    def async_keywords(self) -> frozenset[str]:
        """The keyword arguments of `vllm.AsyncEngineArgs`."""
        return frozenset(_fields(self._classes(_ENGINE_FILE), "AsyncEngineArgs"))

    @functools.cached_property
    def flags(self) -> frozenset[str]:
        """The flags of `vllm serve`, with underscores. Each field of the server's classes becomes one."""
        classes = [definition for file in _SERVER_FILES for definition in self._classes(file)]
        if not (self._engine_fields and classes):
            return frozenset()
        names = set(_fields(classes, "FrontendArgs"))
        for file in (_ENGINE_FILE, "entrypoints/cli/serve.py", *_SERVER_FILES):
            source = _read(self.package / file)
            names.update(re.findall(r"""\(\s*(?:["']-\w+["'],\s*)?["']--([\w-]+)["']""", source))
            names.update(re.findall(r"""["']--[\w-]+["'],\s*["']--([\w-]+)["']""", source))
        return frozenset(name.replace("-", "_") for name in names)

    @functools.cached_property
    def has_platform_plugin(self) -> bool:
        """Whether a plugin for other hardware is installed. Such a plugin may add arguments."""
        from importlib.metadata import distributions  # It is slow to import.

        installed = distributions(path=list(self._import_path))
        return any(package.entry_points.select(group="vllm.platform_plugins") for package in installed)

    def inner_names(self, argument: str) -> frozenset[str]:
        """Return the fields of the class that an argument such as `compilation_config` is read into."""
        wanted = argument.replace("_", "")
        for file, name in self._config_classes:
            if name.lower() == wanted:
                return frozenset(_fields(self._classes(file), name))
        return frozenset()

    @functools.cached_property
    def _engine_fields(self) -> list[str]:
        return list(_fields(self._classes(_ENGINE_FILE), "EngineArgs"))

    @functools.cached_property
    def _config_classes(self) -> list[tuple[Path, str]]:
        files = [self.package / "config.py", *sorted(self.package.glob("config/*.py"))]
        return [(file, name) for file in files for name in re.findall(r"\nclass (\w+Config)\b", _read(file))]

    def _classes(self, file: str | Path) -> list[ast.ClassDef]:
        return self._parse(self.package / file)


@functools.cache
def find_vllm(import_path: tuple[str, ...]) -> InstalledVllm | None:
    """Return the vLLM that these folders would import, if they have one."""
    for folder in (*map(Path, import_path), *_editable_checkouts(import_path)):
        if (folder / "vllm/__init__.py").is_file():
            return InstalledVllm(folder / "vllm", import_path)
    return None


def _editable_checkouts(import_path: Sequence[str]) -> Iterator[Path]:
    """Yield the folders of `pip install -e`, which an import hook adds in place of the path."""
    for folder in import_path:
        for record in Path(folder).glob("vllm*.dist-info/direct_url.json"):
            origin = json.loads(record.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                yield Path(unquote(urlsplit(origin["url"]).path))


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""


def _parse(file: Path) -> list[ast.ClassDef]:
    try:
        module = ast.parse(_read(file))
    except SyntaxError:  # The cell's interpreter may be newer than this one.
        return []
    return [node for node in module.body if isinstance(node, ast.ClassDef)]


def _fields(classes: Sequence[ast.ClassDef], name: str) -> Iterator[str]:
    """Yield the annotated attributes of a class, and of its bases among `classes`."""
    for definition in classes:
        if definition.name == name:
            for base in definition.bases:
                if isinstance(base, ast.Name) and base.id != name:
                    yield from _fields(classes, base.id)
            for node in definition.body:
                if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                    yield node.target.id
