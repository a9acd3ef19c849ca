"""The walkthrough in docs/known-issues.md, on real vLLM."""

import os
import re
import subprocess
import sys

import pytest
from doc_pages import ROOT, blocks

pytestmark = [pytest.mark.engine, pytest.mark.slow]

FAULT = "assert self.intermediate_tensors is not None"


def test_a_real_fault_goes_from_red_to_a_rule_that_is_still_needed(workplace):
    suite = blocks(ROOT / "docs/known-issues.md")[0]
    workplace.write(suite.file, suite.text)
    failed = workplace.run("suite=stages", "device=cpu")
    assert failed.code == 1 and "fails exactly when parallel.pp>=2" in failed.output, failed.output

    shrunk = workplace.run("shrink", failed.folder, timeout=1800)
    assert shrunk.code == 0 and "enforce_eager=True" in shrunk.output, shrunk.output
    script = [sys.executable, failed.folder / "shrink-1/repro.py"]
    repro = subprocess.run(script, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert repro.returncode and FAULT in repro.stdout + repro.stderr

    rule = workplace.run("report", failed.folder, "--draft-rules").output
    workplace.write(suite.file, suite.text + re.sub("# fill in.*", "docs/fault.md", rule))
    passed = workplace.run("suite=stages", "device=cpu")
    assert (passed.code, sorted(passed.verdicts.values())) == (0, ["passed"] * 2 + ["xfailed"] * 2)

    audit = workplace.run("audit", "suite=stages", "device=cpu")
    assert audit.code == 0 and "still needed" in audit.output, audit.output
