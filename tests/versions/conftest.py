import network_isolation
import pytest


@pytest.fixture(scope="session")
def namespace():
    if not network_isolation.is_possible():
        pytest.skip("other versions run only in a network namespace, which needs unshare, ip and strace")
