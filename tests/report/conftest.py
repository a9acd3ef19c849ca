import contextlib
import resource

import builders as b
import pytest
import sample_run


@pytest.fixture
def sample(tmp_path):
    """The run with every verdict, its logs in tmp_path."""
    return b.replay(sample_run.story(tmp_path))


@pytest.fixture
def disk_of():
    """Within `with disk_of(size)`, the kernel cuts a write short at that size and then refuses it."""

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
