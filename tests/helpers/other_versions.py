"""The versions that docs/versions.md lists, and environments that have them."""

import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
ENVS = ROOT / ".venv/envs"
# Other versions of Ray and vLLM may contact addresses that matrixrun does not know to block.
# The environments are built without bytecode, so Python is allowed to save it for what they import.
_SETUP = "unset PYTHONDONTWRITEBYTECODE && ip link set lo up"
NO_ROUTE_OUT = ["unshare", "-rn", "sh", "-c", f'{_SETUP} && exec "$@"', "sh"]


class Row(NamedTuple):
    version: str
    companion: str  # The version in the column "With".


def documented(component):
    """Return a component's rows of the table, oldest first."""
    lines = (ROOT / "docs/versions.md").read_text().splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    rows = [Row(row[1], row[2].split()[-1]) for row in cells if row[0] == component]
    assert rows, f"docs/versions.md lists no {component}"
    return rows


def build(name, *arguments):
    """Build an environment, or reuse it. This needs the network, so it is done outside the namespace."""
    subprocess.run([ROOT / "scripts/build-env.sh", ENVS / name, *arguments], check=True)
    return ENVS / name


def run_tests(environment, *arguments):
    """Run some of this project's tests in another environment, and return pytest's output."""
    command = [*NO_ROUTE_OUT, environment / "bin/pytest", "-q", "-rfEs", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
