"""Tests which commits are recorded with an environment."""

import json

from planted_history import git, make_repository

from matrixrun.core.environment import Checkout
from matrixrun.node.checkouts import find_checkouts, read_checkout


def install(site, name, origin):
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "direct_url.json").write_text(origin if isinstance(origin, str) else json.dumps(origin))


def test_a_checkout_has_its_commit_and_says_whether_a_tracked_file_is_modified(tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    (commit,) = make_repository(repository, [{"a.py": "1\n"}])
    make_repository(tmp_path / "hook", [{"b.py": "2\n"}])
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "hook/.git"))
    (repository / "untracked.py").touch()
    assert read_checkout(repository) == Checkout(commit=commit, folder=str(repository))
    (repository / "a.py").write_text("2\n")
    assert read_checkout(repository).modified


def test_a_folder_without_a_commit_has_no_checkout(tmp_path):
    assert read_checkout(tmp_path) is None and read_checkout(tmp_path / "missing") is None
    git(tmp_path, "init")
    assert read_checkout(tmp_path) is None


def test_editable_installs_and_those_from_urls_are_recorded_without_their_urls(tmp_path):
    source, first, second = tmp_path / "my source", tmp_path / "first", tmp_path / "second"
    (commit,) = make_repository(source, [{}])
    editable = {"url": source.as_uri(), "dir_info": {"editable": True}}
    install(first, "My_Plugin", editable)
    install(first, "engine", {"url": "https://me:hunter22@example.com/e", "vcs_info": {"commit_id": "abc"}})
    install(first, "damaged", "{")
    install(first, "shadowed", {"url": source.as_uri(), "dir_info": {}})
    install(second, "shadowed", editable)
    assert find_checkouts([str(first), str(second)], {}) == {
        "my-plugin": Checkout(commit=commit, folder=str(source)),
        "engine": Checkout(commit="abc"),
    }
