"""Shell completion: the candidates, and the scripts in real shells."""

import os
import pty
import select
import shutil
import subprocess
from pathlib import Path

import pytest
from project import MATRIXRUN, Project, eventually

from matrixrun.cli.completion import complete

SHELLS = {
    "bash": (["--norc", "--noprofile", "-i"], 'eval "$(matrixrun completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload -Uz compinit; compinit -u -D; eval "$(matrixrun completion zsh)"'),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    for name in (
        "suites/nightly.yaml",
        "suites/x$(touch hit).yaml",
        "other dir/suites/far.yaml",
        "engine.log",
    ):
        project.write(name, "")
    project.env |= {
        "PATH": f"{Path(MATRIXRUN).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "TERM": "vt100",
    }
    return project


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dia", ["diagnose"]),
        ("plan sui", ["suite="]),
        ("suite=nig", ["suite=nightly"]),
        ("suite=smoke,nig", ["suite=smoke,nightly"]),
        ("suite=x", []),
        ("-cd 'other dir' suite=fa", ["suite=far"]),
        ("-cd nowhere suite=", []),
        ("model=llav", ["model=llava_7b"]),
        ("para", ["parallel.", "parallel="]),
        ("++parallel.t", ["++parallel.tp="]),
        ("start=", ["start=cold", "start=warm"]),
        ("model.needs_gpu=t", ["model.needs_gpu=true"]),
        ("driver=vllm_", ["driver=vllm_serve"]),
        ("suite=smoke --mul", ["--multirun"]),
        ("plan --js", ["--json"]),
        ("run --js", []),
        ("--cfg ", ["job"]),
        ("--config-dir ", []),
        ("diagnose ", []),
        ("completion ", ["bash", "fish", "zsh"]),
        ("--only 'unclosed", []),
    ],
)
def test_candidates(project, line, expected):
    assert complete(f"matrixrun {line}") == expected


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_a_real_shell(project, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    flags, setup = SHELLS[shell]
    typed = "matrixrun pla\tsui\tnig\tmodel=smolvlm,llav\t--js\t--config-dir engine.l\t"
    # Ctrl-A goes to the line's start, to print the completed words in place of running them.
    keys = f"set -o emacs; {setup}\n{typed}\x01echo >typed \n"
    controller, terminal = pty.openpty()
    command = ["setsid", "--ctty", "--wait", shell, *flags]
    with subprocess.Popen(
        command, stdin=terminal, stdout=terminal, stderr=terminal, env=project.env
    ) as process:

        def line():
            while select.select([controller], [], [], 0)[0]:
                os.read(controller, 4096)
            return Path("typed").exists() and Path("typed").read_text()

        try:
            os.write(controller, keys.encode())
            completed = eventually(line, 60)
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)

    assert completed == "matrixrun plan suite=nightly model=smolvlm,llava_7b --json --config-dir engine.log\n"


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_offers_the_same(project):
    lines = ("matrixrun plan suite=nig", "matrixrun plan --js", "matrixrun diagnose engine.l")
    script = "matrixrun completion fish | source; for line in $argv; complete -C $line; end"

    output = subprocess.check_output(
        ["fish", "--no-config", "-c", script, *lines], env=project.env, text=True
    )

    assert [line.split("\t")[0] for line in output.splitlines()] == ["suite=nightly", "--json", "engine.log"]
