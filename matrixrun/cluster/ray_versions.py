"""Explains what the installed version of Ray cannot do, and how it differs from a cluster's."""

import os
import re
import subprocess
import sys

from packaging.version import Version

from matrixrun.core import shell

OLDEST_RAY = Version("2.47")
_TOKEN_AUTH_SINCE = Version("2.52")
# Ray's error for a mismatch gives the cluster's versions and then this process's.
_VERSIONS = re.compile(r"Ray: (\S+)\s+Python: (\S+)")
_CONNECT = "import ray, sys; ray.init(address=sys.argv[1])"
_CONNECT_TIMEOUT = 60.0


def token_auth_warning(ray_version: str) -> str | None:
    """Return a warning if a private Ray instance of this version accepts connections without a token."""
    if Version(ray_version) >= _TOKEN_AUTH_SINCE:
        return None
    return (
        f"Ray {ray_version} has no token authentication, so any user of this machine can run code as you"
        f" through this run's private Ray. Ray {_TOKEN_AUTH_SINCE} and newer require a token."
    )


def explain_failed_connection(address: str, error: Exception, ray_version: str) -> str:
    """Return the message for an error of `ray.init`, with the command that fixes a version mismatch."""
    text = str(error)
    if "authentication is enabled on this client" in text:
        text = _error_without_token_auth(address)
    if len(found := _VERSIONS.findall(text)) == 2:
        return _describe_mismatch(address, cluster=found[0], runner=found[1])
    message = f"cannot reach the Ray cluster at cluster.address={address}: {str(error) or repr(error)}"
    if Version(ray_version) < _TOKEN_AUTH_SINCE:
        message += (
            f"\nThis runner has Ray {ray_version}, which cannot send a token. If the cluster requires one,"
            f" it has Ray {_TOKEN_AUTH_SINCE} or newer. Run `ray --version` on its head, and then"
            f" `{_install_command('VERSION')}` here."
        )
    return message


def _error_without_token_auth(address: str) -> str:
    """Return Ray's output when it connects without a token, which is all that an older cluster knows.

    Ray checks authentication before versions. It reads that setting once, so a new process is needed.
    """
    command = [sys.executable, "-c", _CONNECT, address]
    env = {**os.environ, "RAY_AUTH_MODE": "disabled"}
    try:
        return subprocess.run(
            command, env=env, capture_output=True, errors="replace", timeout=_CONNECT_TIMEOUT, check=False
        ).stderr
    except subprocess.TimeoutExpired:
        return ""


def _describe_mismatch(address: str, *, cluster: tuple[str, str], runner: tuple[str, str]) -> str:
    (ray, python), (runner_ray, runner_python) = cluster, runner
    problem = (
        f"the Ray cluster at cluster.address={address} has Ray {ray} on Python {python}, and this runner"
        f" has Ray {runner_ray} on Python {runner_python}. Ray requires the same versions."
    )
    if Version(ray) < OLDEST_RAY or Version(python) < Version("3.11"):
        return f"{problem} Upgrade the cluster: matrixrun needs Ray {OLDEST_RAY} and Python 3.11, or newer."
    if python == runner_python:
        return f"{problem} Run `{_install_command(ray)}`."
    install = "uv pip install --python .venv-cluster"
    return (
        f"{problem} Run `uv venv --python {python} .venv-cluster && {install} PATH && {install} ray=={ray}`,"
        " where PATH is matrixrun's checkout or wheel, and then use .venv-cluster/bin/matrixrun."
    )


def _install_command(ray_version: str) -> str:
    """Return a command that works without pip in the environment, since matrixrun depends on uv."""
    python = shell.quote(sys.executable)
    return f"{python} -m uv pip install ray=={ray_version}"
