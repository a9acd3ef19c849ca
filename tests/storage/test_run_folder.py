import subprocess

import pytest

from matrixrun.core.errors import ConfigError, RunError
from matrixrun.storage.run_folder import create_folder, open_folder


def test_runs_of_the_same_second_get_their_own_folders_and_latest_is_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    with create_folder(None, tmp_path) as first, create_folder(None, tmp_path) as second:
        assert first != second
        assert (tmp_path / "reports/latest").resolve() == second
    assert sorted(path.name for path in first.parent.iterdir()) == ["latest", "noon", "noon-2"]


def test_a_real_folder_named_latest_is_left_alone(tmp_path):
    (tmp_path / "reports/latest").mkdir(parents=True)
    with create_folder(None, tmp_path) as folder:
        assert {path.name for path in folder.parent.iterdir()} == {"latest", folder.name}
    assert not (tmp_path / "reports/latest").is_symlink()


def test_a_named_folder_is_relative_to_cwd_and_gets_no_latest_link(tmp_path):
    with create_folder("my runs/é", tmp_path) as folder:
        assert list(folder.parent.iterdir()) == [tmp_path / "my runs/é"]


@pytest.mark.parametrize(
    ("file", "problem"),
    [("out/notes.txt", "not empty"), ("out/events.jsonl", "earlier run"), ("out", "a file")],
)
def test_existing_files_are_never_overwritten(tmp_path, file, problem):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    with pytest.raises(ConfigError, match=f"reports.dir=out: .*{problem}"), create_folder("out", tmp_path):
        pass
    assert (tmp_path / file).read_text() == "mine"


def test_a_folder_that_cannot_be_created_raises_run_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"cannot write .*file/out"), create_folder("file/out", tmp_path):
        pass


def test_a_folder_in_use_is_refused(tmp_path):
    with create_folder("out", tmp_path) as folder:
        with pytest.raises(ConfigError, match="in use"), create_folder("out", tmp_path):
            pass
        (folder / "events.jsonl").touch()
        with pytest.raises(ConfigError, match="in use"), open_folder(folder):
            pass


def test_a_child_that_outlives_the_run_does_not_hold_the_lock(tmp_path):
    with create_folder(None, tmp_path) as folder:
        (folder / "events.jsonl").touch()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, close_fds=False)
        child.stdin.write(b"started\n")
        child.stdin.flush()
        child.stdout.readline()
    with child, open_folder(tmp_path / "reports/latest") as opened:
        assert opened == folder


def test_opening_a_folder_without_a_run_is_an_error(tmp_path):
    with create_folder(None, tmp_path) as folder:
        (folder / "events.jsonl").touch()
    with pytest.raises(ConfigError, match=r"did you mean .*reports/latest"), open_folder(folder.parent):
        pass
    with pytest.raises(ConfigError, match="no such folder"), open_folder(tmp_path / "nowhere"):
        pass
