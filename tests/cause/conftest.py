import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from matrixrun.cause.analyser import Analyser
from matrixrun.cause.patterns import Patterns
from matrixrun.config.causes import load_causes


@pytest.fixture(scope="session")
def packaged():
    return Path(__file__).parents[2] / "conf"


@pytest.fixture(scope="session")
def patterns(packaged):
    return Patterns(load_causes([packaged]))


@pytest.fixture(scope="session")
def fed(patterns):
    def fed(*parts):
        analyser = Analyser(patterns)
        for part in parts:
            analyser.feed(part.encode() if isinstance(part, str) else part)
        return analyser

    return fed


@pytest.fixture(scope="session")
def cause_of(fed):
    return lambda *parts: fed(*parts).close()


@pytest.fixture
def output_of(tmp_path):
    """What a program really prints, with its standard output buffered as in any pipe."""

    def output_of(source, *command, name="job.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        argv = [sys.executable, *command, name]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(argv, cwd=tmp_path, env=env, timeout=120, check=False, **pipe).stdout

    return output_of
