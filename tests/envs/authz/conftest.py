import pytest

from envs.authz import Authz


@pytest.fixture(scope="module")
def env():
    env = Authz()
    yield env
    env.close()
