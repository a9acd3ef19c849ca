"""The messages about versions of Ray. The errors come from Ray's own check, so a new wording is noticed."""

import platform
import sys
from importlib.metadata import version

import pytest

from matrixrun.cluster.ray_versions import explain_failed_connection, token_auth_warning

RAY, PYTHON = version("ray"), platform.python_version()


def explain(ray, python):
    from ray._private.utils import check_version_info

    with pytest.raises(RuntimeError) as error:
        check_version_info({"ray_version": ray, "python_version": python}, "node 127.0.0.1")
    return explain_failed_connection("head:6379", error.value, RAY)


def test_another_ray_is_named_with_the_command_that_installs_it():
    assert explain("2.50.1", PYTHON) == (
        f"the Ray cluster at cluster.address=head:6379 has Ray 2.50.1 on Python {PYTHON}, and this runner"
        f" has Ray {RAY} on Python {PYTHON}. Ray requires the same versions."
        f" Run `{sys.executable} -m uv pip install ray==2.50.1`."
    )


def test_another_python_needs_a_new_environment():
    message = explain(RAY, "3.12.99")

    assert "uv venv --python 3.12.99 " in message
    assert f" ray=={RAY}`" in message


@pytest.mark.parametrize(("ray", "python"), [("2.46.0", PYTHON), (RAY, "3.10.12")])
def test_a_cluster_that_is_too_old_must_be_upgraded(ray, python):
    message = explain(ray, python)

    assert f"has Ray {ray} on Python {python}" in message
    assert "Upgrade the cluster" in message
    assert "pip install" not in message


def test_any_other_error_is_passed_on():
    message = explain_failed_connection("head:6379", ConnectionError("no route"), "2.61.0")

    assert message == "cannot reach the Ray cluster at cluster.address=head:6379: no route"


@pytest.mark.parametrize(("ray", "warns"), [("2.47.0", True), ("2.51.2", True), ("2.52.0", False)])
def test_a_ray_without_token_authentication_is_warned_of(ray, warns):
    assert bool(token_auth_warning(ray)) == warns
