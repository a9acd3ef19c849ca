"""Runs a project's tests under plain pytest and under matrixrun, and lists those whose verdicts differ.

python benchmarks/pytest_verdicts.py FOLDER TESTS... [--args 'PYTEST ARGUMENTS'] [--set KEY=VALUE]...

Another project's tests may use the network, so run this where there is only loopback, as under `unshare -rn`.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from measuring import MATRIXRUN

_PLUGIN = Path(__file__).with_name("pytest_outcomes.py")


def plain_verdicts(folder: Path, arguments: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return what `python -m pytest` makes of each test, and of each file that fails or skips whole."""
    with tempfile.TemporaryDirectory() as work:
        shutil.copy(_PLUGIN, work)
        result = Path(work, "outcomes.json")
        path = os.pathsep.join(filter(None, [work, env.get("PYTHONPATH")]))
        # Like a run of matrixrun, this one goes on after a failure.
        options = ["-p", _PLUGIN.stem, "--continue-on-collection-errors", "--maxfail=0"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *arguments, *options],
            cwd=folder,
            env={**env, "PYTHONPATH": path, "OUTCOMES_FILE": str(result)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode not in (0, 1):
            output = (done.stdout + done.stderr).decode(errors="replace")
            raise RuntimeError(f"pytest exited with {done.returncode}:\n{output}")
        verdicts: dict[str, str] = json.loads(result.read_text())
        return verdicts


def cell_verdicts(cells: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return each test's verdict from results.json: its cell's, or its own if it shares the cell."""
    verdicts = {}
    for cell in cells:
        results = cell["attempts"][-1]["tests"] if cell["attempts"] else []
        tests = {test["name"]: test["outcome"] for test in results if test["subtest"] is None}
        if len(tests) > 1 and cell["red"] == ("failed" in tests.values()):
            verdicts |= tests
        else:
            verdicts |= dict.fromkeys(tests or [cell["axes"]["pytest.test"]], cell["verdict"])
    return verdicts


def differences(plain: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: pytest {plain.get(name, 'lacks it')}, matrixrun {ours.get(name, 'lacks it')}"
        for name in sorted({*plain, *ours})
        if plain.get(name) != ours.get(name)
    ]


def _run_matrixrun(folder: Path, overrides: Sequence[str], env: Mapping[str, str]) -> list[dict[str, Any]]:
    command = [*MATRIXRUN, "driver=pytest", "history=null", "retry.attempts=1", *overrides]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"matrixrun exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    cells: list[dict[str, Any]] = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tests", nargs="+")
    parser.add_argument("--args", type=shlex.split, default=[], help="further arguments of pytest")
    parser.add_argument("--set", action="append", default=[], help="an override for matrixrun")
    options = parser.parse_args()
    # With one seed, ids that come from a set are the same on both sides.
    env = {**os.environ, "PYTHONHASHSEED": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    plain = plain_verdicts(options.folder, [*options.tests, *options.args], env)
    selection = [f"pytest.tests={json.dumps(options.tests)}", f"pytest.args={json.dumps(options.args)}"]
    cells = _run_matrixrun(options.folder, [*selection, *options.set], env)
    different = differences(plain, cell_verdicts(cells))
    warm = sum(attempt["warm"] for cell in cells for attempt in cell["attempts"])
    print(*different, sep="\n")
    print(f"pytest: {len(plain)} tests, {dict(Counter(plain.values()))}")
    print(f"matrixrun: {len(cells)} cells, {warm} warm; {len(different)} verdicts differ")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
