import pytest

from envs.sysadmin import Sysadmin
from tests.envs.sysadmin.playing import Lab


@pytest.fixture(scope="package")
def env():
    return Sysadmin()


@pytest.fixture(scope="package")
def lab():
    return Lab()
