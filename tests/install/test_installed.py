"""matrixrun as users get it: installed outside the checkout, in a fresh environment without vLLM."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from junitparser import JUnitXml

from matrixrun.cell import ray_patches

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
SOURCES = ("matrixrun", "conf", "suites", "docs", "pyproject.toml", "README.md", "LICENSE", ".gitignore")
# Without bytecode, each of Ray's processes would compile Ray again.
EXCLUDED_VARIABLES = ("PYTHON", "VIRTUAL_ENV", "CUDA_VISIBLE", "GITHUB_", "PYTEST_", "GIT_")
ENV = {name: value for name, value in os.environ.items() if not name.startswith(EXCLUDED_VARIABLES)}
WITHOUT_RAY_OR_NETWORK = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(refuse)
sys.modules.update(ray=None, torch=None)
from matrixrun.cli.main import main
sys.exit(main())
"""
RAY_JOBS = """
ip link set lo up
ray get-auth-token --generate >/dev/null
ray start --head --node-ip-address=127.0.0.1 --num-cpus=2 --object-store-memory=100000000
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
"$1" "$2/green" suite=s --only 'vars.n>2'
! "$1" "$2/red" suite=s
"""


def call(*command, cwd, expect=0):
    env = {**ENV, "MATRIXRUN_CACHE": str(cwd / ".cache")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def install(folder, origin):
    """Install matrixrun in a new venv, delete the sources, and return the venv's `bin` folder."""
    source = folder / "source"
    source.mkdir(parents=True)
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if origin == "wheel":
        call(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=source)
        (requirement,) = folder.glob("*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("git is not installed")
        author = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for step in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "all"]):
            call("git", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    call(UV, "pip", "install", "--python", "env/bin/python", requirement, cwd=folder)
    shutil.rmtree(source)
    return folder / "env" / "bin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    yield functools.cache(lambda origin: install(folder / origin, origin))
    shutil.rmtree(folder)


@pytest.fixture(params=["wheel", "git"])
def scripts(request, installed):
    return installed(request.param)


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "mes essais (été)"
    folder.mkdir()
    return folder


def planned(scripts, home, *arguments):
    return json.loads(call(scripts / "matrixrun", "plan", "--json", *arguments, cwd=home).stdout)["cells"]


def test_every_file_of_the_package_its_groups_and_its_suites_is_installed(scripts, home):
    def files(folder):
        return {p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}

    (package,) = scripts.parent.glob("lib/*/site-packages/matrixrun")

    assert files(package / "packaged/conf") == files(ROOT / "conf")
    assert files(package / "packaged/suites") == files(ROOT / "suites")
    assert files(package) >= files(ROOT / "matrixrun")
    assert "smolvlm" in call(scripts / "matrixrun", "--help", cwd=home).stdout


@pytest.mark.ray
@pytest.mark.parametrize("scripts", ["wheel", pytest.param("git", marks=pytest.mark.slow)], indirect=True)
def test_smoke_passes_in_an_empty_folder(scripts, home):
    call(scripts / "matrixrun", "suite=smoke", cwd=home)

    cells = json.loads((home / "reports/latest/results.json").read_text())["cells"]
    cases = [case for suite in JUnitXml.fromfile(str(home / "reports/latest/junit.xml")) for case in suite]
    assert {cell["verdict"] for cell in cells} == {"passed"}
    assert [case.is_passed for case in cases] == [True] * len(cells)


def test_the_users_own_suites_and_groups_come_first(scripts, home):
    (home / "suites").mkdir()
    (home / "suites/smoke.yaml").write_text(
        "matrix: {model: [smolvlm, smolvlm_shrunk]}\nset: {parallel.tp: 2}\n"
    )
    (home / "conf/model").mkdir(parents=True)
    (home / "conf/model/smolvlm.yaml").write_text("id: my/own\nheads: 7\n")

    own, packaged = planned(scripts, home, "suite=smoke", "cluster.gpus=2", "cluster.cpus=8")

    assert (own["id"], packaged["id"]) == ("model=smolvlm", "model=smolvlm_shrunk")
    assert "7" in own["skip"]
    assert packaged["gpus"] == ["0", "1"]


@pytest.mark.parametrize("scripts", ["wheel"], indirect=True)
def test_a_plan_needs_neither_ray_nor_torch_nor_the_network(scripts, home):
    arguments = ("plan", "suite=vlm", "cluster=h100_x8", "--json")

    done = call(scripts / "python", "-c", WITHOUT_RAY_OR_NETWORK, *arguments, cwd=home)

    assert any(cell["gpus"] for cell in json.loads(done.stdout)["cells"])


def test_the_pages_that_packaged_rules_link_to_are_installed(scripts, home):
    lines = call(scripts / "matrixrun", "issues", cwd=home).stdout.splitlines()
    links = [line.split(maxsplit=1)[1] for line in lines if line.startswith("  issue")]
    pages = [link for link in links if not link.startswith("https://")]

    assert pages
    assert [page for page in pages if not (home / page.partition("#")[0]).is_file()] == []


def test_a_vllm_suite_explains_how_to_install_vllm(scripts, home):
    done = call(
        scripts / "matrixrun", "suite=vlm", "cluster.cpus=4", "cluster.memory=64GiB", cwd=home, expect=2
    )

    assert "pip install vllm" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (home / "reports").exists()


@pytest.mark.slow
def test_the_ray_job_example_runs_on_a_cluster_and_passes_its_failure_on(tmp_path, home):
    # The namespaces leave the cluster only loopback, and end its processes with the test's.
    unshare = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs ip, and namespaces of its own")
    scripts = install(tmp_path, "wheel")
    call(UV, "pip", "install", "--compile-bytecode", "--python", scripts / "python", "ray[default]", cwd=home)
    # Without this file in its home, Ray's job server contacts a cloud metadata address.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "suites").mkdir()
    (home / "suites/s.yaml").write_text("set: {function: 'job:odd'}\nmatrix: {vars.n: [1, 2, 3]}\n")
    (home / "job.py").write_text("def odd(config):\n    assert config['vars']['n'] % 2\n")
    variables = [f"HOME={tmp_path}", f"PATH={scripts}:{ENV['PATH']}"]
    variables += [f"{name}={value}" for name, value in ray_patches.LOOPBACK_ENV.items()]

    with tempfile.TemporaryDirectory() as short:
        script = ("sh", "-euc", RAY_JOBS, "sh", ROOT / "examples/ci/ray-job.sh", tmp_path / "runs")
        call("env", *variables, f"RAY_TMPDIR={short}", *unshare, *script, cwd=home)

    def verdicts(name):
        cells = json.loads((tmp_path / "runs" / name / "results.json").read_text())["cells"]
        return [cell["verdict"] for cell in cells]

    assert (verdicts("green"), verdicts("red")) == (["passed"], ["passed", "failed", "passed"])
    assert (tmp_path / "runs/history.json").exists()
