"""Enough of the Hub's HTTP API, on loopback, for the real client to publish to and download from."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

USER = "tester"
TOKEN_ROLES = {"hf_writer": "write", "hf_reader": "read"}


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files = {}, {}
        self.outages = {}  # by a word in the path, how many more requests fail
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer, *headers = self.answer(self.path.partition("?")[0], body)
        encoded = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(encoded)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else encoded)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def answer(self, path, body):
        hub, role = self.server, TOKEN_ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if path.startswith("/storage/"):
            hub.large_files[path.removeprefix("/storage/")] = body
            return 200, {}
        for word, count in hub.outages.items():
            if count and word in path:
                hub.outages[word] -= 1
                return 503, {"error": "Try later"}
        if self.command in ("GET", "HEAD") and "whoami" not in path:
            return self.read(unquote(path), role)
        if role is None:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{hub.url}/storage/{each['oid']}"}}} for each in objects]
            return 200, {"transfer": "basic", "objects": uploads}

        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(\w*).*", path)
        if not match or match[1] not in hub.repositories:
            return 404, {"error": "Repository not found"}, ("X-Error-Code", "RepoNotFound")
        name, repository = match[1], hub.repositories[match[1]]
        if match[2] == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "regular" if path.endswith((".md", ".json")) else "lfs" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if match[2] == "commit":
            self.commit(repository, map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{repository.commit}", "commitOid": repository.commit}
        return 404, {"error": "Not found"}

    def read(self, path, role):
        name, action, file = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)(?:/\w+/(.+))?.*", path).groups()
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and role is None):
            return 404 if role else 401, {"error": "Repository not found"}, ("X-Error-Code", "RepoNotFound")
        if action == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repository.files]
        if action == "resolve":
            tag = hashlib.sha256(repository.files[file]).hexdigest()
            return 200, repository.files[file], ("X-Repo-Commit", repository.commit), ("ETag", f'"{tag}"')
        return 200, {"id": name, "private": repository.private, "sha": repository.commit}

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if request["organization"] != USER:
            return 403, {"error": "You have no rights in this namespace"}
        status = 409 if name in self.server.repositories else 200
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(private))
        return status, {"url": f"{self.server.url}/{name}"}

    def commit(self, repository, operations):
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del repository.files[value["path"]]

    def log_message(self, *arguments):
        pass
