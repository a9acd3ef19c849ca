"""Dumps the stack of each process of a hung attempt."""

import shutil
import time
from collections.abc import Sequence

from matrixrun.cell.processes import Process, read_proc_file

_MAX_PROCESSES = 64
_PY_SPY_TIMEOUT = 10
_TOTAL_TIMEOUT = 120


def dump_stacks(tree: Sequence[Process], py_spy: str | None) -> tuple[str, str | None]:
    """Return the stacks as text, and a note if a Python stack could not be read."""
    py_spy = py_spy or shutil.which("py-spy")
    sections, note, deadline = [], None, time.monotonic() + _TOTAL_TIMEOUT
    for process in tree[:_MAX_PROCESSES]:
        if b"python" not in read_proc_file(process.pid, "maps"):
            wait_channel = read_proc_file(process.pid, "wchan").decode(errors="replace").strip("0")
            text = "Not a Python process." + (f" It waits in {wait_channel}." if wait_channel else "")
        elif py_spy is None:
            text = note = "No Python stacks were saved: py-spy is not installed on the node."
        elif time.monotonic() > deadline:
            text = note = f"Some stacks were not saved: py-spy took more than {_TOTAL_TIMEOUT} s."
        else:
            text, problem = _run_py_spy(py_spy, process.pid)
            note = problem or note
        sections.append(
            f"== pid {process.pid}, child of {process.parent}: {process.command}\n{text.strip()}\n"
        )
    if len(tree) > _MAX_PROCESSES:
        sections.append(f"== and {len(tree) - _MAX_PROCESSES} more processes\n")
    return "\n".join(sections), note


def _run_py_spy(py_spy: str, pid: int) -> tuple[str, str | None]:
    import subprocess  # It imports `threading`, whose hook would run at every fork of the fork server.

    try:
        command = [py_spy, "dump", "--pid", str(pid)]
        completed = subprocess.run(command, capture_output=True, timeout=_PY_SPY_TIMEOUT, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error), f"py-spy could not read the stack of pid {pid}."
    if completed.returncode == 0:
        return completed.stdout.decode(errors="replace"), None
    text = (completed.stderr or completed.stdout).decode(errors="replace")
    if "permission denied" in text.lower() or "not permitted" in text.lower():
        return text, "py-spy is not permitted to read stacks here: it needs ptrace (CAP_SYS_PTRACE)."
    return text, f"py-spy could not read the stack of pid {pid}."
