import pytest

from envs.builtin.authz import Authz


@pytest.fixture(scope="module")
def env():
    env = Authz()
    yield env
    env.close()
