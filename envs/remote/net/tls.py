"""Whom to trust over https, and the TLS settings of a WebSocket."""

from __future__ import annotations

import os
import ssl
import threading
from typing import Any

import requests


def authorities() -> str:
    return (
        os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or requests.utils.DEFAULT_CA_BUNDLE_PATH
    )


class _WritesFirst(ssl.SSLSocket):
    """Reads nothing until its first message has gone.

    websockets reads on a thread of its own. A TLS 1.3 server sends session tickets unasked, and if OpenSSL takes those
    in while the opening request is being written, that request is now and then lost and the handshake hangs.
    """

    @property
    def _written(self) -> threading.Event:
        return vars(self).setdefault("_written_event", threading.Event())

    def sendall(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().sendall(*args, **kwargs)
        finally:
            self._written.set()

    def recv(self, *args: Any, **kwargs: Any) -> bytes:
        self._written.wait()
        return super().recv(*args, **kwargs)

    def close(self) -> None:
        self._written.set()
        super().close()


def socket_context() -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=authorities())
    context.sslsocket_class = _WritesFirst
    return context
