"""Keeps the tests that start no engine away from the real hub, which a plan asks for a model's sizes."""

import os
import socket

import pytest

_ORIGINAL_ENDPOINT = os.environ.get("HF_ENDPOINT")
# A port that is bound and does not listen refuses each connection at once.
_CLOSED = socket.socket()
_CLOSED.bind(("127.0.0.1", 0))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Set HF_ENDPOINT. A fixture would run too late for wider-scoped fixtures that copy the environment."""
    if not item.get_closest_marker("engine"):
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{_CLOSED.getsockname()[1]}"
    elif _ORIGINAL_ENDPOINT:
        os.environ["HF_ENDPOINT"] = _ORIGINAL_ENDPOINT
    else:
        os.environ.pop("HF_ENDPOINT", None)
