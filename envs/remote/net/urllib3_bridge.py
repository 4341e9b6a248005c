"""The one file that touches private names of urllib3 and http.client.

The client has to dial its own sockets, so that it connects to the very address that it checked and so that a timer can
cut a slow reply. Neither library has a public way to hand it a socket. The alternative, patching
`socket.create_connection`, would affect every other library in the process.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from http.client import HTTPConnection
from typing import Any

from requests.adapters import HTTPAdapter


class DiallingAdapter(HTTPAdapter):
    """An adapter with one connection, whose socket comes from `dial(host, port)`."""

    def __init__(self, dial: Callable[[str, int], socket.socket]) -> None:
        super().__init__(pool_connections=1, pool_maxsize=1)
        self._dial = dial

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        if "ConnectionCls" not in vars(pool):
            dial, plain = self._dial, pool.ConnectionCls

            class Dialled(plain):  # type: ignore[valid-type,misc]
                def _new_conn(self) -> socket.socket:
                    return dial(self.host, self.port)

            pool.ConnectionCls = Dialled
        return pool

    def close(self) -> None:
        """Closes the connection now. urllib3 would leave it open until its pool is garbage collected."""
        pools = self.poolmanager.pools
        for key in pools.keys():  # noqa: SIM118 - this container refuses plain iteration
            pools[key].close()
        super().close()


def tunnel(sock: socket.socket, proxy: str, host: str, port: int) -> None:
    """Asks the proxy at the other end of `sock` to connect it to `host`."""
    connection: Any = HTTPConnection(host, port)
    connection.set_tunnel(host, port, HTTPAdapter().proxy_headers(proxy))
    connection.sock = sock
    connection._tunnel()
