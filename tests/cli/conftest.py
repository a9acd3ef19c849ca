import pytest

from matrixrun.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command that starts no Ray in this process, and return (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("MATRIXRUN_CACHE", str(tmp_path / ".cache"))

    def call(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return call
