import pytest

from envs.builtin.debugger import Debugger


@pytest.fixture(scope="session")
def env():
    debugger = Debugger()
    yield debugger
    debugger.close()
