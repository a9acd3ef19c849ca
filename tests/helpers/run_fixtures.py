"""Fixtures for the tests of reports and storage."""

import contextlib
import resource

import builders as b
import pytest
import sample_run


@pytest.fixture
def sample(tmp_path):
    """A run with every verdict, whose logs are in tmp_path."""
    return b.replay(sample_run.make_events(tmp_path))


@pytest.fixture
def file_size_limit():
    """Simulate a full disk: inside `with file_size_limit(size)`, writes past that size fail."""

    @contextlib.contextmanager
    def limited(size):
        original = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original)

    return limited
