import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from matrixrun.config.causes import load_causes
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns


@pytest.fixture(scope="session")
def packaged_conf():
    return Path(__file__).parents[2] / "conf"


@pytest.fixture(scope="session")
def patterns(packaged_conf):
    return ErrorPatterns(load_causes([packaged_conf]))


@pytest.fixture(scope="session")
def feed_log(patterns):
    def feed_log(*parts):
        analyser = LogAnalyser(patterns)
        for part in parts:
            analyser.feed(part.encode() if isinstance(part, str) else part)
        return analyser

    return feed_log


@pytest.fixture(scope="session")
def find_cause(feed_log):
    return lambda *parts: feed_log(*parts).close()


@pytest.fixture
def run_script(tmp_path):
    """Run a script and return its output, with stdout buffered as it is in a pipe."""

    def run_script(source, *command, name="job.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        argv = [sys.executable, *command, name]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(argv, cwd=tmp_path, env=env, timeout=120, check=False, **pipe).stdout

    return run_script
