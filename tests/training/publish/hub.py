"""A loopback stand-in for as much of the Hub as pushing a model needs, with weights going through LFS."""

import json
import re
import threading

from tests.training.workers import hub

TOKEN = "hf_plantedtokenplantedtoken"


class ModelHub(hub.Hub):
    def __init__(self):
        super().__init__()
        self.who = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.failures = {}
        """For paths that hold a key: the status to answer with, or None to drop the connection, or "hang"."""
        self.blobs = {}
        self.hanging, self.released = threading.Event(), threading.Event()

        class Handler(self.RequestHandlerClass):
            def do_PUT(self):
                self.do_POST()

        self.RequestHandlerClass = Handler

    def handle_error(self, request, address):
        """A dropped connection is an exception in the handler."""

    def answer(self, method, path, body):
        for words, status in self.failures.items():
            if words in path:
                if status == "hang":
                    self.hanging.set()
                    self.released.wait()
                if status in (None, "hang"):
                    raise ConnectionAbortedError
                return status, {"error": f"Refused, for {TOKEN}"}
        if path == "/api/whoami-v2":
            return 200, self.who
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return super().answer(method, path, body)
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            wanted = json.loads(body)["objects"]
            return 200, {
                "objects": [at | {"actions": {"upload": {"href": f"{self.url}/blobs/{at['oid']}"}}} for at in wanted]
            }
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
        if not found or found[1] not in self.repos:
            return 404, {"error": "Repository not found"}
        return self._in_model(*found.groups(), body)

    def _in_model(self, repo, verb, name, body):
        files = self.repos[repo]
        status, answer = self._in_repo(repo, verb, name, body)
        if verb == "preupload":
            for file in answer["files"]:
                file["uploadMode"] = "lfs" if file["path"].endswith(".safetensors") else "regular"
        elif verb == "commit":
            large = [change["value"] for change in map(json.loads, body.splitlines()) if change["key"] == "lfsFile"]
            files |= {file["path"]: self.blobs[file["oid"]] for file in large}
        elif verb is None:
            answer["siblings"] = [{"rfilename": name} for name in files]
        return status, answer
