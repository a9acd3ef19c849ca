"""Makes a virtual environment extend another, so that `environment.overlay` installs only what differs."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from matrixrun.node.versions import normalised_name

_PRINT_IMPORT_PATH = """
import os, sys
stdlib = os.path.dirname(os.__file__)
print(*(path for path in sys.path[1:] if os.path.isdir(path) and not path.startswith(stdlib + "/lib-")
        and path != stdlib), sep="\\n")
"""


def interpreter_import_path(python: str) -> list[str]:
    """Return the folders of an interpreter's own packages. PYTHONPATH is left out."""
    command = [python, "-E", "-c", _PRINT_IMPORT_PATH]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    return [os.fsdecode(line) for line in output.splitlines() if line]


@contextlib.contextmanager
def extending(folder: Path, python: str) -> Iterator[None]:
    """Let the new environment in `folder` fall back on `python`'s. Install the overlay inside the block.

    uv does not see the packages behind a `.pth` file, and would install each dependency again. During the
    block it finds a copy of their metadata, which lists no files, so replacing a package deletes nothing.
    """
    site = next(folder.glob("lib/*/site-packages"))
    import_path = interpreter_import_path(python)
    copies = _copy_metadata(import_path, site)
    yield
    for copy in copies:
        if (copy / "INHERITED").exists():
            shutil.rmtree(copy)
    lines = (f"import site; site.addsitedir({path!a})\n" for path in import_path)
    (site / "~inherited.pth").write_text("".join(lines))
    _add_programs(Path(python).parent, folder / "bin")


def _copy_metadata(import_path: Sequence[str], site: Path) -> list[Path]:
    copies: dict[str, Path] = {}
    for source in (path for folder in import_path for path in Path(folder).glob("*.dist-info/METADATA")):
        if (name := normalised_name(source.parent.name.partition("-")[0])) not in copies:
            copies[name] = copy = site / source.parent.name
            copy.mkdir()
            shutil.copyfile(source, copy / "METADATA")
            (copy / "INHERITED").touch()
            files = ("METADATA", "INHERITED", "RECORD")
            (copy / "RECORD").write_text("".join(f"{copy.name}/{file},,\n" for file in files))
    return list(copies.values())


def _add_programs(source: Path, target: Path) -> None:
    """Provide the other environment's programs. Its scripts, such as `pytest`, get the new interpreter."""
    for program in source.iterdir():
        path = target / program.name
        if os.path.lexists(path) or not (program.is_file() and os.access(program, os.R_OK | os.X_OK)):
            continue
        with program.open("rb") as file:
            if file.readline(4096).startswith(b"#!" + bytes(source / "python")):
                path.write_bytes(b"#!" + bytes(target / "python") + b"\n" + file.read())
                path.chmod(0o755)
            else:
                path.symlink_to(program)
