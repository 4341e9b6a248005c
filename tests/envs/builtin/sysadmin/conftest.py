import pytest

from envs.builtin.sysadmin import Sysadmin
from tests.envs.builtin.sysadmin.playing import Lab


@pytest.fixture(scope="package")
def env():
    return Sysadmin()


@pytest.fixture(scope="package")
def lab():
    return Lab()
