"""Times cells that do nothing: against pytest-forked, and against hydra-ray-launcher."""

import os
import secrets
import sys
import tempfile
from pathlib import Path

from measuring import MATRIXRUN, Row, install_into, pytest_command, speedup_row, time_alternately, wall_time

from matrixrun.cell import import_hook, ray_patches

_FILES = {
    "trivial.py": "def run(config):\n    assert config['vars']['n'] >= 0\n",
    "suites/trivial.yaml": "set: {function: 'trivial:run', cluster.cpus: 2, history: null}",
    "test_peer.py": "import pytest\n@pytest.mark.parametrize('n', range(2000))\ndef test(n): assert n >= 0",
    "app.py": "import hydra\n@hydra.main(None, None, None)\ndef run(config): assert config.n >= 0\nrun()",
}
_LAUNCHER = "hydra-ray-launcher==1.2.2"


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="b") as name:  # Ray's socket paths must be short.
        folder, repeats = Path(name), 1 if quick else 3
        (folder / "suites").mkdir()
        for file, text in _FILES.items():
            (folder / file).write_text(text)

        def ours(cells: int) -> float:
            return wall_time([*MATRIXRUN, "suite=trivial", f"vars.n=range({cells})", "-m"], folder)

        forked = pytest_command("-p", "xdist", "-p", "pytest_forked", "-n2", "--forked", "test_peer.py")
        many = time_alternately(
            {"matrixrun": lambda: ours(2000), "pytest": lambda: wall_time(forked, folder)}, repeats
        )
        launcher, env = _launcher(folder)
        few = time_alternately(
            {"matrixrun": lambda: ours(100), "launcher": lambda: wall_time(launcher, folder, env)}, repeats
        )
    return [
        speedup_row(
            "2,000 trivial `python` cells", "`pytest -n2 --forked`", 1, many["matrixrun"], many["pytest"]
        ),
        speedup_row("100 trivial cells", "hydra-ray-launcher", 4, few["matrixrun"], few["launcher"]),
    ]


def _launcher(folder: Path) -> tuple[list[str], dict[str, str]]:
    """Return the peer's command and environment. Its Ray is patched like ours, and has only loopback."""
    site = folder / "site"
    # Its requirements are for launching on AWS, and would replace the Ray that both sides are to use.
    install_into(site, "--no-deps", _LAUNCHER)
    (site / "sitecustomize.py").symlink_to(import_hook.__file__)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = {**os.environ, **ray_patches.LOOPBACK_ENV, "PYTHONPATH": str(site), "HOME": str(folder)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": str(folder)}
    init = {"address": "local", "num_cpus": 2, "include_dashboard": "false", "_node_ip_address": "127.0.0.1"}
    overrides = [f"++hydra.launcher.ray.init.{key}={value}" for key, value in init.items()]
    app = [sys.executable, "app.py", "-m", "+n=range(100)", "hydra/launcher=ray", *overrides]
    app += ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    return ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *app], env
