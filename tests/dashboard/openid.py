"""A loopback stand-in for the Hub's sign-in, and a client that goes through it as a browser would."""

import time
from urllib.parse import parse_qs, urlsplit

import requests
from joserfc import jwt
from joserfc.jwk import ECKey

from tests.training.workers.hub import Hub


class SignInHub(Hub):
    def __init__(self):
        super().__init__()
        self._key = ECKey.generate_key("P-256")
        self._claims = {}

    def space_variables(self, owner="ada"):
        """What the Hub documents for a Docker Space with `hf_oauth: true`. SYSTEM is not among them."""
        return {
            "SPACE_ID": f"{owner}/gymdeck",
            "SPACE_AUTHOR_NAME": owner,
            "SPACE_REPO_NAME": "gymdeck",
            "SPACE_HOST": f"{owner}-gymdeck.hf.space",
            "CPU_CORES": "2",
            "OAUTH_CLIENT_ID": "id",
            "OAUTH_CLIENT_SECRET": "secret",
            "OAUTH_SCOPES": "openid profile",
            "OPENID_PROVIDER_URL": self.url,
        }

    def answer(self, method, path, body):
        if path == "/.well-known/openid-configuration":
            routes = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
            urls = {name: f"{self.url}/oauth/{route}" for name, route in routes.items()}
            return 200, {"issuer": self.url, "id_token_signing_alg_values_supported": ["ES256"], **urls}
        if path == "/oauth/keys":
            return 200, {"keys": [self._key.as_dict(private=False)]}
        if path == "/oauth/token":
            identity = jwt.encode({"alg": "ES256"}, self._claims, self._key)
            return 200, {"access_token": "token", "token_type": "Bearer", "expires_in": 3600, "id_token": identity}
        return super().answer(method, path, body)

    def sign_in(self, dashboard_url, name):
        """The cookies that the dashboard sets once `name` has pressed its button and agreed on the Hub."""
        login = requests.get(f"{dashboard_url}/login/huggingface", allow_redirects=False, timeout=60)
        assert login.headers["location"].startswith(f"{self.url}/oauth/authorize")
        asked = {key: values[0] for key, values in parse_qs(urlsplit(login.headers["location"]).query).items()}
        now = int(time.time())
        self._claims = {"iss": self.url, "aud": "id", "sub": name, "preferred_username": name}
        self._claims |= {"nonce": asked["nonce"], "iat": now, "exp": now + 3600}
        callback = requests.get(
            f"{dashboard_url}/login/callback",
            params={"code": "code", "state": asked["state"]},
            cookies=login.cookies.get_dict(),
            allow_redirects=False,
            timeout=60,
        )
        return callback.cookies.get_dict()
