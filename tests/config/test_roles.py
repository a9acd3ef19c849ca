"""The keys under `roles`, and the config that each role gets."""

import pytest
from project import Project

import matrixrun
from matrixrun.cell.roles import cell_roles
from matrixrun.core.config import CellConfig

TWO_ROLES = """
    set:
      command: [run]
      env: {KEPT: a, DROPPED: b}
      engine: {max-model-len: 128, seed: 1}
      resources.gpu_memory: 1GiB
      roles:
        first:
          parallel.tp: 2
          resources: {gpu_memory: 2GiB}
          env: {DROPPED: null, ADDED: 3}
          engine.max_model_len: 256
        second:
        third: {function: "cells:serve", companion: true, timeout.total: 2m, vars.size: "${parallel.tp}"}
    """


@pytest.fixture
def load(tmp_path):
    project = Project(tmp_path)

    def load(suite, *overrides):
        project.write("suites/s.yaml", suite)
        return matrixrun.load("suite=s", *overrides, multirun=True, cwd=project.path).cells

    return load


def roles(cell):
    return {role.name: role for role in cell_roles(CellConfig(cell.config))}


def test_a_role_has_the_cells_config_with_its_own_typed_keys(load):
    first, second, third = roles(*load(TWO_ROLES)).values()

    assert (first.config.parallel.tp, first.config.resources.gpu_memory) == (2, 2 * 2**30)
    assert first.config.env == {"KEPT": "a", "ADDED": "3"}
    assert first.config.engine == {"max_model_len": 256, "seed": 1}
    assert (second.config.parallel.tp, second.config.env) == (1, {"KEPT": "a", "DROPPED": "b"})
    assert (second.config.driver, third.config.driver) == ("command", "python")
    assert (third.companion, third.config.timeout.total, third.config.vars) == (True, 120, {"size": 1})


def test_a_roles_key_can_be_an_axis_and_a_role_can_be_removed(load):
    cells = load(TWO_ROLES, "roles.second.parallel.tp=1,4", "~roles.third")

    assert [cell.id for cell in cells] == ["roles.second.parallel.tp=1", "roles.second.parallel.tp=4"]
    assert [[role.config.parallel.tp for role in roles(cell).values()] for cell in cells] == [[2, 1], [2, 4]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("roles.a.parallel.tpp: 2", "did you mean 'parallel.tp'"),
        ("roles.a.parallel.tp: many", "roles.a.parallel.tp must be a whole number"),
        ("roles.a.compagnon: true", "did you mean 'companion'"),
        ("roles.a.retry.attempts: 2", "retry.attempts is the same for all roles"),
        ("roles.a.model: smollm", "model is the same for all roles"),
        ("roles.a.engine.tensor_parallel_size: 2", "set parallel.tp instead"),
        ("roles.a.env.CUDA_VISIBLE_DEVICES: 1", "set resources.gpus instead"),
        ("roles: {Pre-fill: {}}", "'Pre-fill' cannot be the name of a role"),
        ("roles: [a, b]", "roles"),
        ("roles.a: 3", "roles.a"),
        ("roles.a.companion: true", "every role is a companion"),
        ("roles.a: {command: [x], function: 'm:f'}", "role a has a command and a function"),
        ("driver: transformers, model: distilgpt2, parallel.nodes: 2", "transformers runs on one node"),
        ("driver: transformers, model: distilgpt2, roles: {a: {}, b: {}}", "transformers runs in one role"),
        ("driver: transformers, model: distilgpt2, roles.a.command: [x]", "no role would run the driver"),
    ],
)
def test_a_mistake_in_a_role_is_refused_at_its_line(load, keys, message):
    with pytest.raises(matrixrun.ConfigError, match=r"s\.yaml:2") as error:
        load(f"description: d\nset: {{command: [run], {keys}}}")

    assert message in str(error.value)


def test_a_role_with_nothing_to_run_is_named(load):
    with pytest.raises(matrixrun.ConfigError, match="its role clent runs that driver"):
        load("set: {roles: {client: {command: [run]}, clent: {vars.n: 1}}}")
