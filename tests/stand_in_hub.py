"""Enough of the Hub's HTTP API, on loopback, for the real client to publish to and download from."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml

USER = "tester"
TOKEN_ROLES = {"hf_writer": "write", "hf_reader": "read"}
ORGANISATION = "lab"
DATASET_ID = r"(?:[\w-]+/)?[\w.-]+"


def name_error(name):
    """The Hub's rules for a repository's name."""
    if not re.fullmatch(r"\w([\w.-]{0,94}\w)?", name, re.ASCII) or re.search(r"--|\.\.|\.(git|ipynb)$", name):
        return "Only regular characters and '-', '_', '.' are accepted, and at most 96 of them"
    return None


def card_errors(text):
    """The Hub's rules for a card's metadata."""
    front = re.match(r"---\n(.*?)\n---\n", text, re.DOTALL)
    metadata = yaml.safe_load(front[1]) if front else {}
    if not all(isinstance(tag, str) and tag for tag in metadata.get("tags", ())):
        yield '"tags" must be an array of strings'
    for model in metadata.get("model-index", ()):
        for result in model["results"]:
            if not (model.get("name") and result["task"].get("type") and result["dataset"].get("name")):
                yield '"model-index" lacks a required field'
            if not re.fullmatch(DATASET_ID, kind := result["dataset"]["type"], re.ASCII):
                yield f'"model-index[0].results[0].dataset.type" with value "{kind}" fails to match the pattern'
            if not all(metric.get("type") and "value" in metric for metric in result["metrics"]):
                yield '"metrics" lacks a required field'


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
        self.outage_reply = 503, {"error": "Try later"}
        self.requests = []  # the time and the path of each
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
            if hashlib.sha256(body).hexdigest() != (name := path.removeprefix("/storage/")):
                return 400, {"error": "The file is not the one that was announced"}
            hub.large_files[name] = body
            return 200, {}
        hub.requests.append((time.monotonic(), path))
        for word, count in hub.outages.items():
            if count and word in path:
                hub.outages[word] -= 1
                return hub.outage_reply
        if self.command in ("GET", "HEAD") and "whoami" not in path:
            return self.read(unquote(path), role)
        if role is None:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "orgs": [{"name": ORGANISATION}], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            errors = [{"message": each} for each in card_errors(json.loads(body)["content"])]
            return 400 if errors else 200, {"errors": errors, "warnings": []}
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
            self.commit(changed := Repository(files=dict(repository.files)), map(json.loads, body.splitlines()))
            for error in card_errors(changed.files.get("README.md", b"").decode()):
                return 400, {"error": f"Invalid metadata in README.md: {error}"}
            repository.files = changed.files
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
        if error := name_error(request["name"]):
            return 400, {"error": error}
        if request["organization"] not in (USER, ORGANISATION):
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
