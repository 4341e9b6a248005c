import pytest

from envs.debugger import Debugger


@pytest.fixture(scope="session")
def env():
    debugger = Debugger()
    yield debugger
    debugger.close()
