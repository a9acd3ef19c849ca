"""The patches of Ray, and the import hook that applies them. Ray is a stub here, so nothing starts."""

import logging
import subprocess
import sys

import pytest

from matrixrun.cell import import_hook, ray_patches

NODE = "class Node:\n    def start_api_server(self, **options): print('dashboard started')"
USAGE = "def get_cloud_from_metadata_requests(): return 'requested'"
STUB = {
    "ray/__init__.py": "__version__ = '2.61.0'\ndef init(): pass",
    "ray/_private/node.py": NODE,
    "ray/_common/usage/usage_lib.py": USAGE,
}


@pytest.fixture
def run_python(workplace):
    """Run code in an interpreter that has only the hook, the given files and the standard library."""

    def run_python(files, code):
        for name, text in files.items():
            if text is not None:
                workplace.write(f"site/{name}", text)
        site = workplace.path / "site"
        (site / "sitecustomize.py").symlink_to(import_hook.__file__)
        command = [sys.executable, "-S", "-c", f"import sitecustomize\n{code}"]
        return subprocess.run(command, cwd=site, env={}, capture_output=True, text=True)

    return run_python


def test_importing_ray_blocks_metadata_requests_and_the_unwanted_dashboard(run_python):
    code = """
import ray
print(ray._common.usage.usage_lib.get_cloud_from_metadata_requests())
ray._private.node.Node().start_api_server(include_dashboard=False)
ray._private.node.Node().start_api_server(include_dashboard=True)
"""
    assert run_python(STUB, code).stdout == "unknown\ndashboard started\n"


@pytest.mark.parametrize(("value", "noted"), [(None, True), (False, False)])
def test_the_log_says_when_rays_default_dashboard_is_left_out(run_python, value, noted):
    code = f"import ray; ray._private.node.Node().start_api_server(include_dashboard={value})"
    result = run_python(STUB, code)
    assert (result.returncode, result.stdout, "gets no dashboard" in result.stderr) == (0, "", noted)


@pytest.mark.parametrize(
    ("file", "text", "target"),
    [
        ("ray/_common/usage/usage_lib.py", "def renamed(): pass", "get_cloud_from_metadata_requests"),
        ("ray/_common/usage/usage_lib.py", None, "get_cloud_from_metadata_requests"),
        ("ray/_private/accelerators/tpu.py", "def renamed(): pass", "_get_tpu_metadata"),
        ("ray/_private/node.py", "class Node: pass", "start_api_server"),
        ("ray/_private/node.py", None, "start_api_server"),
    ],
)
def test_a_ray_that_lacks_the_target_of_a_safety_patch_cannot_be_imported(run_python, file, text, target):
    result = run_python({**STUB, file: text}, "import ray; print('imported')")

    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot run this version of Ray safely" in result.stderr
    assert target in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("usage", "expected"), [(USAGE, "unknown\n"), ("", "absent\n")])
def test_an_old_ray_is_patched_only_if_it_requests_metadata(run_python, usage, expected):
    files = {
        "ray/__init__.py": "__version__ = '2.43.0'\ndef init(): pass",
        "ray/_private/node.py": NODE,
        "ray/_private/usage/usage_lib.py": usage,
    }
    code = """
from ray._private.usage import usage_lib
print(getattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "absent")())
"""
    assert run_python(files, code).stdout == expected


@pytest.mark.parametrize(("version", "package"), [("2.48.0", "_private"), ("2.49.0", "_common")])
def test_the_metadata_patch_is_required_from_the_first_ray_that_requests_it(run_python, version, package):
    files = {"ray/__init__.py": f"__version__ = '{version}'\ndef init(): pass", "ray/_private/node.py": NODE}

    result = run_python({**files, f"ray/{package}/usage/usage_lib.py": ""}, "import ray")

    assert f"cannot patch ray.{package}.usage.usage_lib" in result.stderr


def test_an_unrelated_module_named_ray_is_left_alone(run_python):
    assert run_python({"ray.py": "length = 3"}, "import ray; print(ray.length)").stdout == "3\n"


def test_the_hook_imports_next_to_nothing(run_python):
    imported = run_python({"empty.py": ""}, "import sys; print(*sys.modules)").stdout.split()

    assert "sitecustomize" in imported
    assert not {"logging", "typing", "re", "matrixrun"} & set(imported)


def test_a_run_with_an_unpatchable_ray_ends_with_a_clear_error(workplace):
    for name, text in {**STUB, "ray/_common/usage/usage_lib.py": ""}.items():
        workplace.write(f"stub/{name}", text)
    workplace.write("suites/s.yaml", "set: {command: [echo]}")

    outcome = workplace.run("suite=s", env={"PYTHONPATH": str(workplace.path / "stub")})

    assert outcome.code == 3
    assert "cannot run this version of Ray safely" in outcome.output
    assert "Traceback" not in outcome.output


def test_a_speed_patch_with_no_target_is_logged_and_the_others_apply(monkeypatch, caplog):
    stub = type(sys)("stub_ray")
    stub.present = 1
    monkeypatch.setitem(sys.modules, "stub_ray", stub)
    caplog.set_level(logging.INFO, "matrixrun")

    for name in ("gone", "present"):
        ray_patches.apply(ray_patches.Patch(f"stub_ray:{name}", lambda value: value + 1))

    assert (stub.present, hasattr(stub, "gone")) == (2, False)
    assert "Skipped the patch of stub_ray:gone" in caplog.text
