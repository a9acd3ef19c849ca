"""`--cfg` and `--info`: print the cells' configs and where they came from, and run nothing."""

from collections.abc import Iterator, Mapping, Sequence

from matrixrun.cli.output import print_text
from matrixrun.config.repository import open_repository
from matrixrun.core.cell import Cell
from matrixrun.core.masking import Secrets
from matrixrun.core.plural import plural
from matrixrun.matrix.origins import Origins, trace
from matrixrun.report.resolved_config import as_yaml
from matrixrun.runner.planning import expand_locally, with_workarounds
from matrixrun.runner.request import RunRequest


def print_info(request: RunRequest, topic: str) -> None:
    # The search path comes first and alone, because it explains a file that is not found.
    if topic in ("all", "searchpath"):
        print_text("\n".join(_search_path(request)))
    if topic == "searchpath" or (topic == "all" and not request.overrides):
        return
    matrix, settings, _ = expand_locally(request)
    origins = trace(request.loaded, matrix.cells, request.overrides)
    if topic != "config":
        print_text("\n".join(_defaults_lists(matrix.cells, origins)))
    if topic in ("all", "config"):
        print_text(as_yaml(with_workarounds(matrix, settings), origins).rstrip("\n"))


def _search_path(request: RunRequest) -> Iterator[str]:
    repository = open_repository(request.overrides, request.config_dirs, request.cwd)
    for title, folders in (("groups", repository.conf_dirs), ("suites", repository.suite_dirs)):
        yield f"Search path of {title}, where the first wins"
        yield from (f"  {folder}" for folder in folders)
        yield ""


def _defaults_lists(cells: Sequence[Cell], origins: Mapping[str, Origins]) -> Iterator[str]:
    secrets = Secrets(cells=cells)
    alike: dict[object, list[Cell]] = {}
    for cell in cells:
        alike.setdefault((origins[cell.key].files, *cell.groups.items()), []).append(cell)
    for first, *others in alike.values():
        more = f" and {plural(len(others), 'other cell')}" if others else ""
        yield f"Defaults list of {first.key}{more}"
        options = ", ".join(f"{group}={option}" for group, option in secrets.mask(first).groups.items())
        yield f"  options: {options or 'none'}"
        files = origins[first.key].files
        width = max((len(name) for name, _ in files), default=0)
        yield from (f"  {name:<{width}}  @{package}" for name, package in files)
        yield ""
