"""The plugin of a test under `matrixrun debug`. It opens pdb on each failure, and turns off time limits."""

from pathlib import Path
from types import TracebackType
from typing import Any

import pytest

from matrixrun.cell import debugger


class Debugging:
    """Unlike with `--pdb`, quitting does not end the session, so the verdict is the one that a run gives."""

    def __init__(self, config: pytest.Config) -> None:
        # pytest-forked hides a test's output, and passes on no frames.
        config.option.forked = False

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        if call.excinfo:
            print(f"\n{report.longreprtext}", flush=True)
            debugger.post_mortem(call.excinfo.value, _user_frames(call.excinfo.tb))

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Tell pytest-timeout that the timer is set, so that it sets none."""
        return True


def _user_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return a traceback without the frames of pytest, or of unittest's assertions."""
    entries = []
    while frames:
        entries.append(frames)
        frames = frames.tb_next
    for entry in reversed(entries):
        frame = entry.tb_frame
        is_pytest = {"_pytest", "pluggy"} & set(Path(frame.f_code.co_filename).parts)
        if not is_pytest and "__unittest" not in frame.f_globals:
            frames = TracebackType(frames, frame, entry.tb_lasti, entry.tb_lineno)
    return frames
