"""The story of docs/known-issues.md, on real vLLM."""

import os
import re
import subprocess
import sys

import pytest
from pages import ROOT, blocks

pytestmark = [pytest.mark.engine, pytest.mark.slow]

FAULT = "assert self.intermediate_tensors is not None"


def test_a_real_fault_goes_from_red_to_a_rule_that_is_still_needed(workplace):
    suite = blocks(ROOT / "docs/known-issues.md")[0]
    workplace.write(suite.file, suite.text)
    red = workplace.run("suite=stages", "device=cpu")
    assert red.code == 1 and "fails exactly when parallel.pp>=2" in red.output, red.output

    shrunk = workplace.run("shrink", red.folder, timeout=1800)
    assert shrunk.code == 0 and "enforce_eager=True" in shrunk.output, shrunk.output
    script = [sys.executable, red.folder / "shrink-1/repro.py"]
    alone = subprocess.run(script, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert alone.returncode and FAULT in alone.stdout + alone.stderr

    rule = re.search(r"(?ms)^known_issues:.*?\n\n", red.output)[0]
    workplace.write(suite.file, suite.text + re.sub("# fill in.*", "docs/fault.md", rule))
    green = workplace.run("suite=stages", "device=cpu")
    assert (green.code, sorted(green.verdicts.values())) == (0, ["passed"] * 2 + ["xfailed"] * 2)

    audit = workplace.run("audit", "suite=stages", "device=cpu")
    assert audit.code == 0 and "still needed" in audit.output, audit.output
