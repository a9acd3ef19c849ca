"""Where each process of a stuck attempt stands."""

import shutil
import subprocess
from collections.abc import Sequence

from matrixrun.cell.processes import Process, read_proc_file

_MAX_PROCESSES = 64
_SECONDS_EACH = 10


def dump_stacks(tree: Sequence[Process], py_spy: str | None) -> tuple[str, str | None]:
    """The text to keep, and a note if a Python stack could not be read."""
    py_spy = py_spy or shutil.which("py-spy")
    sections, note = [], None
    for each in tree[:_MAX_PROCESSES]:
        if b"python" not in read_proc_file(each.pid, "maps"):
            waiting = read_proc_file(each.pid, "wchan").decode(errors="replace").strip("0")
            text = "Not a Python process." + (f" It waits in {waiting}." if waiting else "")
        elif py_spy is None:
            text = note = "No Python stacks were saved: py-spy is not installed on the node."
        else:
            text, problem = _ask(py_spy, each.pid)
            note = problem or note
        sections.append(f"== pid {each.pid}, child of {each.parent}: {each.command}\n{text.strip()}\n")
    if len(tree) > _MAX_PROCESSES:
        sections.append(f"== and {len(tree) - _MAX_PROCESSES} more processes\n")
    return "\n".join(sections), note


def _ask(py_spy: str, pid: int) -> tuple[str, str | None]:
    try:
        command = [py_spy, "dump", "--pid", str(pid)]
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS_EACH, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error), f"py-spy could not read the stack of pid {pid}."
    if done.returncode == 0:
        return done.stdout.decode(errors="replace"), None
    text = (done.stderr or done.stdout).decode(errors="replace")
    if "permission denied" in text.lower() or "not permitted" in text.lower():
        return text, "py-spy is not permitted to read stacks here: it needs ptrace (CAP_SYS_PTRACE)."
    return text, f"py-spy could not read the stack of pid {pid}."
