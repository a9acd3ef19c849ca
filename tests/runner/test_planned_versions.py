"""At planning, a cell's versions are those of the folders that it imports from."""

import builders
import pytest

from matrixrun.core.settings import Settings
from matrixrun.runner.planning import facts_before_run


@pytest.mark.parametrize(
    ("keys", "version"),
    [
        ({}, "1.0"),
        ({"env.PYTHONPATH": "v2"}, "2.0"),
        ({"env.PYTHONPATH": ""}, None),
        ({"env.PYTHONPATH": "v2", "environment.paths": ["v3"]}, "3.0"),
    ],
)
def test_a_cells_own_folders_decide_its_versions(tmp_path, keys, version):
    for number in "123":
        (tmp_path / f"v{number}" / f"kernels-{number}.0.dist-info").mkdir(parents=True)
    facts = facts_before_run(Settings(), tmp_path, {"PYTHONPATH": "v1"})(builders.cell({}, set=keys))
    assert facts.versions.get("kernels") == version and "pytest" in facts.versions


def test_versions_are_unknown_if_the_cell_moves_its_site_packages(tmp_path):
    cell = builders.cell({}, set={"env.PYTHONUSERBASE": "other"})
    assert facts_before_run(Settings(), tmp_path)(cell).versions is None
