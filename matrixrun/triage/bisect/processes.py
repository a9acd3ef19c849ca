"""Runs the trials of one step at the same time, each in its own process, and reads their results."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from matrixrun.core.errors import ExitCode, RunError
from matrixrun.node.checkouts import git_variables
from matrixrun.node.folders import cache_folder
from matrixrun.runner.signals import caught_signals
from matrixrun.storage import codec
from matrixrun.storage.journal import read_run
from matrixrun.storage.run_folder import write_error
from matrixrun.triage.bisect import trial
from matrixrun.triage.bisect.outcomes import read_try
from matrixrun.triage.bisect.state import Trial, Try
from matrixrun.triage.bisect.trial import TrialSpec

_POLL_SECONDS = 0.05


class Stopped(Exception):
    """A signal has ended the trials that were running."""

    def __init__(self, exit_code: ExitCode) -> None:
        self.exit_code = exit_code


def run_trials(specs: Sequence[TrialSpec], cwd: Path, on_result: Callable[[Trial], None]) -> None:
    """Pass each trial on as it ends. Raises Stopped, or RunError if a trial's run itself breaks."""
    running: dict[subprocess.Popen[bytes], TrialSpec] = {}
    with caught_signals() as signals:
        try:
            for spec in specs:
                running[_start(spec, cwd)] = spec
            while running and not signals:
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None]:
                    _close_input(process)
                    on_result(_read_result(running.pop(process), process.returncode))
        finally:
            for process in running:
                _close_input(process)
            for process in running:
                process.wait()
    if signals:
        raise Stopped(ExitCode.INTERRUPTED if signals[0] == "interrupted" else ExitCode.TERMINATED)


def log_path(folder: str | Path) -> Path:
    """Return the file that has the terminal output of the trial in this folder."""
    return Path(folder).with_suffix(".log")


def _start(spec: TrialSpec, cwd: Path) -> "subprocess.Popen[bytes]":
    try:
        log = log_path(spec.folder).open("wb")
    except OSError as error:
        raise write_error(log_path(spec.folder), error) from error
    with log:
        process = subprocess.Popen(
            # Without -P, the user's working tree would be on the import path.
            [sys.executable, "-P", "-m", trial.__name__],
            cwd=cwd,
            env={**git_variables(), "MATRIXRUN_CACHE": str(cache_folder(os.environ))},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    assert process.stdin is not None
    # If the process has died, its exit status is reported.
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(codec.dumps(spec) + b"\n")
        process.stdin.flush()
    return process


def _close_input(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()


def _read_result(spec: TrialSpec, exit_code: int) -> Trial:
    folder, log = Path(spec.folder), log_path(spec.folder)

    def restore_paths(text: str) -> str:
        if spec.workspace and spec.point.commit:
            return text.replace(str(spec.workspace.checkout(spec.point.commit)), spec.workspace.root)
        return text

    if exit_code == ExitCode.OK:
        run = read_run(folder)
        judgements = [run.judgement(run.records[key]) for key in spec.keys]
        finished = [judgement for judgement in judgements if judgement.verdict != "not_run"]
        tries = [read_try(judgement, restore_paths) for judgement in finished or judgements[:1]]
    else:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        problem = restore_paths(last_line.removeprefix(trial.ERROR_PREFIX))
        # A config that is invalid at one commit is like a broken build.
        if exit_code != ExitCode.USAGE:
            raise RunError(f"the trial at {spec.point.title} broke: {problem}\n  see {log}")
        tries = [Try(problem=problem)]
    return Trial(at=spec.point.name, folder=folder.name, tries=tuple(tries))
