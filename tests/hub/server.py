"""The routes of the stand-in Hub. Tests use it through tests/loopback_hub.py."""

import base64
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit


@dataclass
class Commit:
    id: str
    files: dict
    title: str
    message: str
    parent: "Commit | None"

    def history(self):
        return [self, *(self.parent.history() if self.parent else [])]


@dataclass
class Repo:
    id: str
    private: bool = False
    gated: bool = False  # Like a private repo, a gated one opens only to its owner.
    refs: dict = field(default_factory=dict)

    def commit(self, files, ref="main", parent=None, title="Upload", message=""):
        self.refs[ref] = Commit(os.urandom(20).hex(), files, title, message, parent)
        return self.refs[ref]

    def at(self, revision):
        known = {commit.id: commit for head in self.refs.values() for commit in head.history()}
        if found := (known | self.refs).get(revision):
            return found
        raise Reply(404, code="RevisionNotFound")


@dataclass
class Request:
    line: str  # such as "GET /api/whoami-v2"
    query: str
    headers: dict
    body: bytes
    user: str | None = None
    role: str | None = None


class Reply(Exception):
    """What a route returns, or raises to refuse."""

    def __init__(self, status=200, body=b"", headers=None, code=None, message=None):
        self.status, self.headers = status, dict(headers or {})
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if code:
            self.headers["X-Error-Code"] = code
        if message:
            self.headers["X-Error-Message"] = message


@dataclass
class Fault:
    pattern: str
    how: object
    times: float
    headers: dict | None = None


def blob(name, content):
    """How the Hub describes a file: Git's hash, and for a large file its LFS pointer."""
    lfs = None
    if name.endswith((".safetensors", ".bin", ".parquet")):
        oid = hashlib.sha256(content).hexdigest()
        lfs = {"oid": oid, "sha256": oid, "size": len(content), "pointerSize": 130}
    stored = json.dumps(lfs).encode() if lfs else content
    git = hashlib.sha1(b"blob %d\0%s" % (len(stored), stored)).hexdigest()
    return {"oid": git, "blobId": git, "size": len(content), "lfs": lfs}


def etag(name, content):
    described = blob(name, content)
    return (described["lfs"] or described)["oid"]


class Routes:
    """The Hub's state, and one method for each request that it answers."""

    REPO = r"([^/]+/[^/]+)"
    DATASET = r"(datasets/[^/]+/[^/]+)"  # which is its key in `repos`
    TABLE = (
        (r"GET /api/whoami-v2", "whoami"),
        (r"POST /api/repos/create", "create_repo"),
        (r"POST /api/validate-yaml", "validate_card"),
        (rf"GET /api/models/{REPO}(?:/revision/(.+))?", "repo_info"),
        (rf"GET /api/models/{REPO}/tree/([^/]+)(?:/(.+))?", "tree"),
        (rf"GET /api/models/{REPO}/commits/(.+)", "list_commits"),
        (rf"GET /api/models/{REPO}/auth-check/write", "check_write"),
        (rf"POST /api/models/{REPO}/branch/(.+)", "create_branch"),
        (rf"POST /api/models/{REPO}/preupload/(.+)", "preupload"),
        (rf"POST /api/models/{REPO}/commit/(.+)", "create_commit"),
        (rf"POST /{REPO}\.git/info/lfs/objects/batch", "lfs_batch"),
        (r"PUT /lfs/(\w+)", "lfs_put"),
        (rf"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)", "download"),
        (rf"GET /api/{DATASET}(?:/revision/(.+))?", "repo_info"),
        (rf"GET /api/{DATASET}/tree/([^/]+)(?:/(.+))?", "tree"),
        (rf"(?:GET|HEAD) /{DATASET}/resolve/([^/]+)/(.+)", "download"),
    )

    def __init__(self):
        self.url = ""
        self.repos, self.tokens, self.large_files = {}, {}, {}

    def answer(self, request):
        try:
            if header := request.headers.get("authorization"):
                if (token := header.removeprefix("Bearer ")) not in self.tokens:
                    raise Reply(401, message="Invalid credentials in Authorization header")
                request.user, request.role = self.tokens[token]
            for pattern, method in self.TABLE:
                if match := re.fullmatch(pattern, request.line):
                    parts = [unquote(part) for part in match.groups() if part]
                    return getattr(self, method)(request, *parts)
            return Reply(404)
        except Reply as refusal:
            return refusal

    def open(self, request, repo_id, write=False):
        repo, is_owner = self.repos.get(repo_id), request.user == repo_id.split("/")[-2]
        if repo is None or (repo.private and not is_owner):
            raise Reply(404 if request.user else 401, code="RepoNotFound")
        if write and not (request.role == "write" and (is_owner or "create_pr" in request.query)):
            raise Reply(403, message="Write access is needed")
        return repo

    def whoami(self, request):
        if not request.user:
            raise Reply(401)
        auth = {"accessToken": {"role": request.role}}
        return Reply(body={"type": "user", "name": request.user, "orgs": [], "auth": auth})

    def create_repo(self, request):
        asked = json.loads(request.body)
        owner = asked["organization"] or request.user
        repo_id = f"{owner}/{asked['name']}"
        if request.role != "write" or owner != request.user:
            raise Reply(403, message="You may not create this repo")
        if repo_id in self.repos:
            raise Reply(409, {"url": f"{self.url}/{repo_id}"})
        private = asked.get("visibility") == "private" or bool(asked.get("private"))
        self.repos[repo_id] = Repo(repo_id, private)
        self.repos[repo_id].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        return Reply(body={"url": f"{self.url}/{repo_id}"})

    def validate_card(self, request):
        from huggingface_hub import ModelCard
        from yaml import YAMLError

        try:
            ModelCard(json.loads(request.body)["content"])
        except (ValueError, YAMLError):
            return Reply(400, {"errors": [{"message": "the metadata is not valid"}]})
        return Reply(body={})

    def repo_info(self, request, repo_id, revision="main"):
        repo = self.open(request, repo_id)
        head = repo.at(revision)
        files = [
            {"rfilename": name, **(blob(name, content) if "blobs" in request.query else {})}
            for name, content in head.files.items()
        ]
        info = {"id": repo.id, "sha": head.id, "private": repo.private, "siblings": files}
        return Reply(body=info)

    def tree(self, request, repo_id, revision, folder=""):
        files = self.open(request, repo_id).at(revision).files
        names = [name for name in files if name.startswith(folder)]
        return Reply(body=[{"type": "file", "path": n, **blob(n, files[n])} for n in names])

    def list_commits(self, request, repo_id, revision):
        rest = {"authors": [], "date": "2026-01-01T00:00:00.000Z"}
        history = self.open(request, repo_id).at(revision).history()
        return Reply(
            body=[{"id": c.id, "title": c.title, "message": c.message, **rest} for c in history]
        )

    def check_write(self, request, repo_id):
        self.open(request, repo_id, write=True)
        return Reply(body=b"OK")

    def create_branch(self, request, repo_id, branch):
        repo = self.open(request, repo_id, write=True)
        if branch in repo.refs:
            raise Reply(409)
        repo.refs[branch] = repo.at(json.loads(request.body).get("startingPoint", "main"))
        return Reply()

    def preupload(self, request, repo_id, revision):
        files = self.open(request, repo_id, write=True).at(revision).files
        asked = json.loads(request.body)
        ignored = (asked.get("gitIgnore") or files.get(".gitignore", b"").decode()).splitlines()
        modes = [
            {
                "path": name,
                "uploadMode": "lfs" if blob(name, b"")["lfs"] else "regular",
                "shouldIgnore": any(fnmatch(name, pattern) for pattern in ignored),
                "oid": etag(name, files[name]) if name in files else None,
            }
            for name in (file["path"] for file in asked["files"])
        ]
        return Reply(body={"files": modes})

    def lfs_batch(self, request, repo_id):
        self.open(request, repo_id)
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] not in self.large_files:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
        return Reply(body={"transfer": "basic", "objects": objects})

    def lfs_put(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Reply(400, message="The content does not match its hash")
        self.large_files[oid] = request.body
        return Reply()

    def create_commit(self, request, repo_id, revision):
        repo = self.open(request, repo_id, write=True)
        head = repo.at(revision)
        header, *changes = map(json.loads, request.body.splitlines())
        header, files = header["value"], dict(head.files)
        if header.get("parentCommit", head.id) != head.id:
            raise Reply(412, message="A commit has happened since")
        for change in changes:
            value = change["value"]
            if change["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif change["key"] == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise Reply(404, code="EntryNotFound")
        page, reply = f"{self.url}/{repo_id}", {}
        if "create_pr" in request.query:
            number = 1 + sum(ref.startswith("refs/pr/") for ref in repo.refs)
            revision, reply["pullRequestUrl"] = f"refs/pr/{number}", f"{page}/discussions/{number}"
        commit = repo.commit(files, revision, head, header["summary"], header["description"])
        return Reply(
            body={**reply, "commitOid": commit.id, "commitUrl": f"{page}/commit/{commit.id}"}
        )

    def download(self, request, repo_id, revision, name):
        repo = self.open(request, repo_id)
        if repo.gated and request.user != repo_id.split("/")[-2]:
            raise Reply(403 if request.user else 401, code="GatedRepo")
        head = repo.at(revision)
        headers = {"X-Repo-Commit": head.id}
        if name not in head.files:
            raise Reply(404, headers=headers, code="EntryNotFound")
        content = head.files[name]
        headers["ETag"] = f'"{etag(name, content)}"'
        if start := re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", "")):
            headers["Content-Range"] = f"bytes {start[1]}-{len(content) - 1}/{len(content)}"
            return Reply(206, content[int(start[1]) :], headers)
        return Reply(200, content, headers)


class Handler(BaseHTTPRequestHandler):
    """Carries one request to the routes, by way of the log and the injected faults."""

    def respond(self):
        hub, url = self.server.hub, urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(f"{self.command} {url.path}", url.query, headers, body)
        with hub.lock:
            hub.requests.append(request.line)
            fault = hub.take_fault(request.line)
            if callable(fault.how):
                fault.how()
            if isinstance(fault.how, int):
                reply = Reply(fault.how, b"<html>Injected failure</html>", fault.headers)
            else:
                reply = hub.routes.answer(request)
        if fault.how == "no reply":
            return
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2 if fault.how == "drop" else None])

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *args):
        """Keep standard error for the code under test."""
