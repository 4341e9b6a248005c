"""These fail plainly when an upgrade moves a private name that envs/remote/net/urllib3_bridge.py relies on."""

import http.client
import socket
from contextlib import closing

import pytest
import requests
import urllib3

from envs.remote.net.urllib3_bridge import DiallingAdapter
from tests.envs.remote.servers import Plain

MEND = "has moved. Mend envs/remote/net/urllib3_bridge.py, or address checks and deadlines are bypassed."


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (urllib3.connection.HTTPConnection, "_new_conn"),
        (urllib3.HTTPConnectionPool, "ConnectionCls"),
        (urllib3.HTTPSConnectionPool, "ConnectionCls"),
        (urllib3.PoolManager(), "pools"),
        (requests.adapters.HTTPAdapter, "get_connection_with_tls_context"),
        (http.client.HTTPConnection, "_tunnel"),
    ],
)
def test_the_private_names_are_still_there(owner, name):
    assert hasattr(owner, name), f"{name} {MEND}"


def test_every_socket_comes_from_our_dial_and_is_closed_with_the_adapter():
    sockets = []

    def dial(host, port):
        sockets.append(socket.create_connection((host, port)))
        return sockets[-1]

    with Plain({"/": [1]}) as server, closing(DiallingAdapter(dial)) as adapter:
        assert adapter.send(requests.Request("GET", server.url).prepare()).json() == [1]
    assert [sock.fileno() for sock in sockets] == [-1], f"The place where urllib3 dials {MEND}"
