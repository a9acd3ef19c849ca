"""A pytest plugin that keeps `make quick` quick: a test that starts Ray fails unless it is marked."""

import contextlib
import threading

import psutil
import pytest

MARKS = ("ray", "engine", "slow")
# Ray's processes live for more than a second, even in the shortest run.
POLL_SECONDS = 0.25


def _ray_pids():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name() in ("gcs_server", "raylet") and process.status() != psutil.STATUS_ZOMBIE:
                yield process.pid


@contextlib.contextmanager
def _forbid_ray():
    finished, found = threading.Event(), set()

    def watch():
        while not finished.wait(POLL_SECONDS):
            found.update(_ray_pids())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    if found:
        pytest.fail(
            "This test starts Ray. Mark it with `pytest.mark.ray`, so that `make quick` leaves it out."
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with contextlib.nullcontext() if any(map(item.get_closest_marker, MARKS)) else _forbid_ray():
        return (yield)


pytest_runtest_call = pytest_runtest_setup
