"""Tests the parts of `matrixrun bisect` that start no Ray: ranges, checkouts, slots and the stored state."""

import shutil
from pathlib import Path

import builders as b
import pytest
from planted_history import SUITE, git, make_repository, plant_fault
from wheels import write_wheel

from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.pytest_result import PytestResult
from matrixrun.core.settings import ClusterSettings, Settings
from matrixrun.matrix.expand import Matrix
from matrixrun.results.verdict import Judgement
from matrixrun.runner.request import RunRequest
from matrixrun.triage.bisect import outcomes, points
from matrixrun.triage.bisect.releases import Index
from matrixrun.triage.bisect.repository import check_out
from matrixrun.triage.bisect.slots import count_slots
from matrixrun.triage.bisect.state import open_state, read_state, write_state
from matrixrun.triage.bisect.workspace import plan_workspace

STORED = Path(__file__).parent / "stored/format-1.json"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--good nope --bad main", "has no such commit"),
        ("--good=--all --bad main", "has no such commit"),
        ("--good main --bad main~1", "are --good and --bad swapped?"),
        ("--good main --bad HEAD", "the same commit"),
        ("--good main~1 --bad main --repo missing", "--repo missing: there is no such folder"),
        ("--good main~1 --bad main --repo . --package x", "not both"),
        ("--good main~1 --bad main --jobs 0", "at least 1"),
        ("--good main~1 --bad main -m vars.n=1,2", "it runs one cell, and this picks 2"),
        ("--good main~1 --bad main reports.dir=suites", "this folder is not empty"),
        ("--good main --bad 2 --package x", "--good main: this is not a version"),
        ("--good 1 --bad 2 --package x", "uv finds no package of this name"),
        ("--good a==1,b --bad a==2", "'b' is not NAME==VERSION"),
        ("--good a==1 --bad a==2,b==1", "a trial cannot remove a package"),
        ("--bad main", "--good"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(project, cli, monkeypatch, arguments, message):
    monkeypatch.setenv("UV_OFFLINE", "1")
    plant_fault(project.path, 2, first_bad=1)
    result = cli("bisect", "suite=s", *arguments.split())
    assert result.code == 2 and message in result.err, result.err
    assert not (project.path / "reports").exists()


def test_a_merged_branch_is_one_step_and_a_good_end_on_another_branch_moves_to_its_start(tmp_path):
    first, second, third = make_repository(tmp_path, [{}, {}, {}])

    def commit(*parents):
        return git(tmp_path, "commit-tree", "HEAD^{tree}", "-m", "x", *(f"-p{parent}" for parent in parents))

    side = commit(first)
    tip, release = commit(side), commit(second)
    merge, logged = commit(third, tip), []

    def names(good):
        return [point.name for point in points.commit_points(tmp_path, good, merge, logged.append)]

    assert names(first) == [first, second, third, merge]
    assert names(side) == [side, tip, merge] and not logged
    assert names(release) == [second, third, merge] and "another branch" in logged[0]


def test_releases_come_in_the_order_of_their_versions_in_either_direction(tmp_path):
    for version in ("1.8", "1.9rc1", "1.9", "1.9.post1", "1.10rc1", "1.10", "1.11", "2.0"):
        write_wheel(tmp_path, "widget", version)
    index = Index(shutil.which("python3"), tmp_path, {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(tmp_path)})
    rising = ["1.8", "1.9", "1.9.post1", "1.10", "1.11"]
    assert [point.name for point in points.release_points(index, "Widget", "1.8", "1.11")] == rising
    assert [point.name for point in points.release_points(index, "widget", "1.11", "1.8")] == rising[::-1]


def test_a_checkout_has_the_commit_and_the_users_inputs_but_nothing_that_was_built(project, tmp_path_factory):
    root, elsewhere = tmp_path_factory.mktemp("above") / "root", tmp_path_factory.mktemp("library")
    old, _ = make_repository(
        root,
        [{".gitignore": "*.so\nmodel\n", "src/a.py": "old\n"}, {"suites/s.yaml": SUITE, "src/a.py": "new\n"}],
    )
    for name in ("kernel.so", "model/weights", "untracked.py", "../sibling.txt"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    command = ["sh", "-c", f"cd {root}/src && {root}/kernel.so {root}-2 {elsewhere}"]
    cell = b.cell(set={"model.id": "model", "command": command, "env.PYTHONPATH": f"{root}/src:{elsewhere}"})
    workspace = plan_workspace(root, cell, RunRequest(overrides=["suite=s"], cwd=root), "name")

    with workspace.checked_out(old) as cwd:
        assert (cwd / "src/a.py").read_text() == "old\n" and not (cwd / "kernel.so").exists()
        for name in ("suites/s.yaml", "model/weights", "untracked.py", "../sibling.txt"):
            assert (cwd / name).read_text() == (root / name).read_text()
        (cwd / "untracked.py").write_text("written by a trial")
        config = CellConfig(workspace.relocate(cell.config, old))
    assert config.command[2] == f"cd {cwd}/src && {root}/kernel.so {root}-2 {elsewhere}"
    assert config.env["PYTHONPATH"] == f"{cwd}/src:{elsewhere}"
    assert not cwd.exists() and (root / "model/weights").exists() and (root / "../sibling.txt").exists()
    assert (root / "untracked.py").read_text() == "untracked.py"


@pytest.mark.parametrize(
    ("settings", "files", "key"),
    [
        ({"environment.paths": ["engine"]}, {}, "paths"),
        ({"environment.packages.e": "./engine"}, {}, "packages"),
        ({}, {"pyproject.toml": "[project]\nname = 'e'\n"}, "overlay"),
        ({}, {}, "paths"),
    ],
)
def test_another_repository_is_replaced_in_the_way_that_the_cell_uses_it(project, settings, files, key):
    root, cell = project.path / "engine", b.cell(set=settings)
    (commit,) = make_repository(root, [files])
    workspace = plan_workspace(root, cell, RunRequest(overrides=["suite=smoke"]), "name")
    environment = workspace.relocate(cell.config, commit)["environment"]
    assert [name for name, value in environment.items() if str(workspace.checkout(commit)) in str(value)] == [
        key
    ]


@pytest.mark.parametrize(
    ("resources", "slots"),
    [
        ({"gpus": 1}, 4),
        ({"gpus": 2}, 2),
        ({"gpus": 1, "gpu_memory": 2**30}, 4),
        ({"cpus": 1}, 3),
        ({"cpus": 8}, 1),
    ],
)
def test_as_many_tries_run_at_once_as_fit_on_whole_gpus(resources, slots):
    cell = b.cell(set={f"resources.{name}": value for name, value in resources.items()})
    settings = Settings(device="cuda", cluster=ClusterSettings(address="a cluster"))
    assert count_slots(Matrix((), (cell,)), cell, settings, [b.node(gpus=4)]) == slots


@pytest.mark.parametrize(
    ("type", "first", "second", "outcome"),
    [
        ("IndexError", "slot 17 at 0x7f00", "slot 4 at 0x7fa0", "bad"),
        ("KeyError", "'layer'", "'head'", "skipped"),
        ("ImportError", "x (/a/site-packages/m.py)", "x (/b/c/lib/site-packages/m.py)", "bad"),
        ("CheckFailed", "contains: row 1 says 'a'", "contains: row 2 says 'b'", "bad"),
        ("CheckFailed", "contains: row 1 says 'a'", "regex: row 1 says 'a'", "skipped"),
    ],
)
def test_only_the_same_cause_is_bad(type, first, second, outcome):
    sought, found = (
        outcomes.read_try(Judgement("failed", True, cause=b.cause(text, type=type)), str)
        for text in (first, second)
    )
    assert outcomes.outcome_of_try(found, sought) == outcome


@pytest.mark.parametrize(
    ("failed", "outcome"), [(["test_a"], "bad"), (["test_b"], "skipped"), (["test_b", "test_a"], "bad")]
)
def test_in_a_cell_of_several_tests_only_the_same_test_is_bad(failed, outcome):
    def read(names):
        cause = b.cause("assert 1 == 2", type="AssertionError")
        tests = [PytestResult(name=f"t.py::{name}", outcome="failed", causes=[cause]) for name in names]
        attempt = b.attempt("failed", cause=cause, tests=tuple(tests))
        return outcomes.read_try(Judgement("failed", True, cause=cause, attempt=attempt), str)

    assert outcomes.outcome_of_try(read(failed), read(["test_a"])) == outcome


def test_a_stored_state_of_format_1_is_read_whole_and_written_the_same(tmp_path):
    state = read_state(STORED)
    sought = outcomes.sought_failure(state.trials, state.trials[0].at)
    assert [outcomes.outcome_of_trial(trial, sought) for trial in state.trials] == ["bad", "good", "skipped"]
    write_state(tmp_path, state)
    assert (tmp_path / "bisect.json").read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "has format 2"),
        ("{", "damaged"),
        ('{"format": 1, "question": "other"}', "another cell"),
    ],
)
def test_a_state_that_cannot_be_continued_is_refused_and_kept(tmp_path, text, message):
    (tmp_path / "bisect.json").write_text(text)
    with pytest.raises(ConfigError, match=message), open_state(".", tmp_path, "question"):
        pass
    assert (tmp_path / "bisect.json").read_text() == text


def test_a_bisection_that_has_ended_is_not_continued_and_one_that_is_running_is_locked(tmp_path):
    with open_state(None, tmp_path, "question") as (first, state):
        with pytest.raises(ConfigError, match="in use"), open_state(None, tmp_path, "question"):
            pass
        state.finished = True
        write_state(first, state)
    with open_state(None, tmp_path, "question") as (second, state):
        assert second != first and not state.finished


def test_a_checkout_of_a_partial_clone_fetches_its_own_files_or_fails(tmp_path, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    origin, root = tmp_path / "origin", tmp_path / "root"
    old, _ = make_repository(origin, [{"a.py": "old\n"}, {"a.py": "new\n"}])
    git(origin, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--filter=blob:none", origin.as_uri(), root)
    before = set(root.rglob("*"))
    check_out(root, old, tmp_path / "checkout")
    assert (tmp_path / "checkout/a.py").read_text() == "old\n"
    assert set(root.rglob("*")) == before

    git(root, "config", "--remove-section", "remote.origin")
    with pytest.raises(ConfigError, match="cannot check out"):
        check_out(root, old, tmp_path / "incomplete")


def test_a_submodule_is_checked_out_at_the_commit_that_its_parent_names(tmp_path):
    root = tmp_path / "root"
    make_repository(root, [{}])
    older, _ = make_repository(root / "kernels", [{"k.cu": "old\n"}, {"k.cu": "new\n"}])
    git(root, "update-index", "--add", "--cacheinfo", f"160000,{older},kernels")
    git(root, "commit", "-m", "Add the kernels")
    check_out(root, "HEAD", tmp_path / "checkout")
    assert (tmp_path / "checkout/kernels/k.cu").read_text() == "old\n"
