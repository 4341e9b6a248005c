"""Spaces, tokens and forbidden addresses. Names are resolved by the tests, and only loopback can be dialled."""

import logging
import socket
from types import SimpleNamespace

import pytest

from envs.errors import BadInput, Outage, ServerError
from envs.remote import connect
from envs.remote.net.network import Credential
from envs.remote.net.sockets import Socket
from envs.remote.net.transport import Transport
from tests.envs.remote.servers import (
    ONE,
    Plain,
    attach,
    attach_tally,
    offline,
    play,
    rewards,
    socket_tally,
    tally_by_id,
)

TOKEN = "planted-secret-123"


@pytest.mark.parametrize(
    ("credential", "name", "value"),
    [
        (TOKEN, "Authorization", f"Bearer {TOKEN}"),
        (f" Bearer {TOKEN}\n", "Authorization", f"Bearer {TOKEN}"),
        (f"X-Api-Key: {TOKEN}", "X-Api-Key", TOKEN),
    ],
)
def test_a_credential_goes_with_every_request(credential, name, value):
    with tally_by_id() as server:
        play(attach_tally(server.url, credential), ONE)
    assert {call.headers[name] for call in server.calls} == {value}
    assert {call.headers["ngrok-skip-browser-warning"] for call in server.calls} == {"1"}


def test_a_token_is_never_logged_nor_repeated_when_the_server_echoes_it(caplog):
    caplog.set_level(logging.DEBUG)
    with tally_by_id() as server:
        env = attach_tally(server.url, TOKEN)
        server.routes["/step"] = lambda call: (400, {"detail": f"bad {call.headers['Authorization']}"})
        record = play(env, ONE).record()
    assert "bad Bearer [hidden]" in record["turns"][0]["observation"]
    assert TOKEN not in f"{caplog.text} {record} {vars(env)}"


def test_a_redirect_is_followed_without_the_token():
    with tally_by_id() as real, Plain({"*": lambda call: (307, b"", {"Location": real.url + call.path})}) as front:
        assert rewards(play(attach_tally(front.url, f"X-Key: {TOKEN}"), ONE, ONE)) == [1, 2]
        with pytest.raises(ServerError, match="404"):
            Socket(Transport(front.url, 30, Credential.parse(f"X-Key: {TOKEN}", front.url), offline()), "/ws")
    assert {call.headers["X-Key"] for call in front.calls} == {TOKEN}
    assert {call.headers["X-Key"] for call in real.calls} == {None}
    assert len(real.sent("/ws")) == 2


def test_a_hugging_face_token_goes_only_to_a_space():
    space = "https://ada-env.hf.space"
    credential = Credential.parse("hf_abcdefgh", space)
    assert credential.headers_for(f"{space}/ws") == {"X-HF-Authorization": "Bearer hf_abcdefgh"}
    for other in ("https://eve-env.hf.space", "http://ada-env.hf.space", "https://ada-env.hf.space.example.org"):
        assert credential.headers_for(other) == {}
    with Plain({}) as server, pytest.raises(BadInput, match="not a Space"):
        attach(server.url, "hf_abcdefgh")
    assert server.calls == []


def test_the_saved_hub_token_is_not_offered_to_other_servers():
    with tally_by_id() as server:
        attach_tally(server.url, network=offline(saved_token=lambda: "hf_abcdefgh"))
    assert not any("hf_" in str(call.headers) for call in server.calls)


def resolving(*addresses):
    """A network where `inner.test` has these addresses."""
    return offline(resolve=lambda host, port: list(addresses) if host == "inner.test" else [host])


@pytest.fixture
def no_proxies(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.usefixtures("no_proxies")
@pytest.mark.parametrize("address", ["169.254.7.7", "fe80::1%eth0", "::ffff:169.254.7.7", "64:ff9b::a9fe:707"])
def test_a_link_local_address_is_refused_also_after_a_redirect(address):
    network = resolving(address)
    with pytest.raises(BadInput, match="link-local"):
        attach("http://inner.test", network=network)
    with Plain({"*": (307, b"", {"Location": "http://inner.test/x"})}) as front:
        with pytest.raises(BadInput, match="link-local"):
            attach(front.url, network=network)
        with pytest.raises(BadInput, match="link-local"):
            Socket(Transport(front.url, 30, None, network), "/ws")


@pytest.mark.usefixtures("no_proxies")
def test_a_name_that_turns_link_local_later_is_refused_then():
    addresses = ["fe80::1", "127.0.0.1"]
    with tally_by_id() as server:
        env = attach_tally(f"inner.test:{server.port}", network=offline(resolve=lambda *_: addresses))
        assert rewards(play(env, ONE)) == [1]
        addresses.pop()
        with pytest.raises(BadInput, match="link-local"):
            play(env, ONE)


def test_requests_go_through_the_proxy_that_the_environment_names(monkeypatch):
    def resolve(host, port):
        if host == "far.test":
            raise socket.gaierror
        return [host]

    with tally_by_id() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        env = attach_tally("http://far.test", network=offline(resolve=resolve))
        assert rewards(play(env, ONE, ONE)) == [1, 2]
    assert {call.headers["Host"] for call in proxy.calls} == {"far.test"}


def test_a_redirected_socket_is_followed():
    with socket_tally(lambda *_: False) as url, Plain({"/ws": (307, b"", {"Location": f"ws{url[4:]}/ws"})}) as front:
        env = attach_tally(front.url)
        assert (env.dialect, rewards(play(env, ONE, ONE))) == ("openenv-ws", [1, 2])


def hub(stage, host):
    return lambda space, token: SimpleNamespace(runtime=SimpleNamespace(stage=stage), host=host)


@pytest.mark.parametrize("status", [200, 503])
def test_a_waking_space_is_waited_for(status):
    said, slept = [], []
    with tally_by_id() as server:
        awake, server.routes = server.routes, {"*": (status, b"<html>Preparing Space</html>")}

        def sleep(seconds):
            slept.append(seconds)
            if sum(slept) >= 120:
                server.routes = awake

        network = offline(space_info=hub("SLEEPING", server.url), sleep=sleep)
        env = attach_tally("ada/env", say=said.append, network=network)
        assert (env.url, rewards(play(env, ONE))) == ("https://huggingface.co/spaces/ada/env", [1])
    assert "Waiting for the Space to wake (115 s so far)." in said


def test_a_front_page_on_every_path_is_not_taken_for_waking():
    with tally_by_id() as server:
        server.routes["*"] = (200, b"<html>Starting a game? Read this.</html>")
        assert attach_tally(server.url, network=offline(sleep=None)).dialect == "http-sessions"


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        ((503, b"The space is paused, ask a maintainer to restart it"), ServerError, "paused"),
        ((503, b"Your space is in error, check its status"), ServerError, "crashed"),
        ((503, b"<html>This Space is starting</html>"), Outage, "did not wake in 10 minutes"),
        ((502, b""), Outage, "unavailable"),
        ((404, b"<html>", {"Ngrok-Error-Code": "ERR_NGROK_3200"}), Outage, "tunnel is offline"),
        ((401, {}), ServerError, "Give its token"),
    ],
)
def test_a_server_that_does_not_answer_is_explained(answer, kind, words):
    with Plain({"*": answer}) as server, pytest.raises(ServerError, match=words) as failure:
        attach(server.url)
    assert type(failure.value) is kind


@pytest.mark.parametrize(("stage", "words"), [("PAUSED", "paused"), ("BUILD_ERROR", "failed to build")])
def test_the_hub_explains_a_space_that_will_not_wake(stage, words):
    with pytest.raises(ServerError, match=words):
        attach("ada/env", network=offline(space_info=hub(stage, None)))


def test_a_private_space_asks_for_a_token():
    def private(space, token):
        error = OSError()
        error.response = SimpleNamespace(status_code=404)
        raise error

    with pytest.raises(BadInput, match="private"):
        attach("ada/env", network=offline(space_info=private))


def test_a_closed_port_is_explained_and_more_so_on_a_space(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(Outage, match="Nothing is listening"):
            connect(url)
        monkeypatch.setenv("SPACE_ID", "ada/gymdeck")
        with pytest.raises(Outage, match="the Space itself"):
            connect(url)
