"""matrixrun itself, without an engine, on each Python of docs/versions.md."""

import pytest
from other_versions import build, documented, run_tests

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespace")]
# The first needs a package index, which the namespace cannot reach. The second tests the page's JavaScript.
IGNORED = ("--ignore=tests/install", "--ignore=tests/report/html/test_page.py")


@pytest.mark.parametrize("row", documented("Python"), ids=lambda row: row.version)
def test_the_core_passes_its_tests(row):
    environment = build(f"core-{row.version}", "core", row.version, row.companion)

    run_tests(
        environment, "-n", "2", "--dist=loadfile", "-m", "not ray and not engine and not slow", *IGNORED
    )
    run_tests(
        environment, "-m", "ray and not slow", "tests/cluster/test_loopback.py", "tests/node/test_attempts.py"
    )
