"""What the dashboard must know about where it runs: on a Space, on Colab, or behind a share link."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import MutableMapping

from envs.errors import GymdeckError

COLAB_FRAMERS = ("https://colab.research.google.com", "https://colab.google.com", "https://*.googleusercontent.com")

_OAUTH_VARIABLES = ("SPACE_ID", "OAUTH_CLIENT_ID", "OAUTH_CLIENT_SECRET", "OAUTH_SCOPES", "OPENID_PROVIDER_URL")
_COLAB_INTERNAL = re.compile(r"([a-z0-9-]+)\.[a-z0-9.-]*(colab|codatalab)-user-runtimes\.internal(:[0-9]+)?")
_COLAB_PUBLIC = re.compile(r"[a-z0-9.-]+(\.prod\.colab\.dev|[.-]colab\.googleusercontent\.com)")


def declare_space(environ: MutableMapping[str, str] = os.environ) -> None:
    """Sets SYSTEM=spaces where the Hub has set up sign-in. A Docker Space does not get that variable from the Hub.

    Without it Gradio mocks the sign-in. It is not in the Dockerfile, because the image also runs off a Space.
    """
    if all(environ.get(name) for name in _OAUTH_VARIABLES):
        environ["SYSTEM"] = "spaces"


def is_colab_host(host: str) -> bool:
    """Whether a Host header is one that Colab's proxy sends. That proxy admits only the notebook's own user."""
    return bool(_COLAB_INTERNAL.fullmatch(host) or _COLAB_PUBLIC.fullmatch(host))


def is_same_colab_machine(host: str, origin_host: str) -> bool:
    """Whether a page's public address belongs to the machine that Colab's proxy knows as `host`.

    Every Colab machine is served under one domain, so the domain alone would let in another user's page.
    """
    internal = _COLAB_INTERNAL.fullmatch(host)
    if not internal:
        return False
    return bool(re.fullmatch(rf"[0-9]+-{internal[1]}(-[a-z])?\.[a-z0-9-]+\.prod\.colab\.dev", origin_host))


def open_share_link(host: str, port: int) -> str:
    """Opens a tunnel from a public gradio.live address to this port, and returns the address."""
    from gradio.networking import setup_tunnel

    try:
        return setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)
    except Exception as error:  # Gradio raises a different kind for each stage: the API, the download and the tunnel.
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise GymdeckError(
            f"The share link could not be opened: {cause} Check this machine's internet access, or use a tunnel of "
            "your own."
        ) from None
