"""Which cells get VLLM_PORT."""

import sys

import pytest

from matrixrun.cell.driver import BUILT_IN, driver_traits
from matrixrun.node import env_vars
from matrixrun.node.messages import NodeSetup


@pytest.mark.parametrize("driver", BUILT_IN)
def test_only_model_cells_get_a_vllm_port_and_it_is_their_own(driver):
    setup = NodeSetup(work="/work", cwd="/", environ={"VLLM_PORT": "5000"}, causes={}, log_cap=1)
    variables = env_vars.base_variables(setup, sys.executable)
    variables |= env_vars.port_variables(20_000, driver_traits(driver))
    assert variables.get("VLLM_PORT") == (None if driver in ("python", "pytest", "command") else "20010")
