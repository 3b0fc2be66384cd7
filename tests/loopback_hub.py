"""A stand-in Hugging Face Hub on 127.0.0.1, for the unmodified client and the `hf` command.

It follows the routes that the client uses, with LFS for safetensors files and no Xet. It shows
what we send and how we take each reply, not what huggingface.co enforces.

    def test_something(hub, tmp_path):
        hub.add_repo("me/model", tmp_path)           # or a dict of names to bytes
        hub.log_in("me")                             # sets HF_TOKEN
        hub.fail("POST .*/commit/", 500, times=2)
        ...
        assert "config.json" in hub.files("me/model")
"""

import os
import re
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.hub.server import Fault, Handler, Repo, Routes


class Hub:
    """A running stand-in. `requests` logs each request as "METHOD /path"."""

    def __init__(self, home, monkeypatch):
        self.routes, self.requests, self.lock = Routes(), [], threading.Lock()
        self.repos = self.routes.repos
        self._home, self._monkeypatch, self._faults = home, monkeypatch, []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.hub = self
        self.url = self.routes.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._point_client_here()

    @property
    def env(self):
        """The environment for a subprocess: this Hub, with the current cache and token."""
        return dict(os.environ)

    def add_repo(self, repo_id, files, *, private=False, gated=False, revision="main"):
        """Commit a folder, or a dict of names to bytes, over what is there. Returns the hash."""
        if not isinstance(files, dict):
            paths = [path for path in Path(files).rglob("*") if path.is_file()]
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        repo = self.repos.setdefault(repo_id, Repo(repo_id, private, gated))
        head = repo.refs.get(revision) or repo.refs.get("main")
        return repo.commit({**(head.files if head else {}), **files}, revision, head).id

    def files(self, repo_id, revision="main"):
        """A repo's files, as a dict of names to bytes."""
        return dict(self.repos[repo_id].at(revision).files)

    def commits(self, repo_id, revision="main"):
        """A repo's commits, the newest first."""
        return self.repos[repo_id].at(revision).history()

    def merge(self, repo_id, number):
        """Merge a pull request as one commit, without the description of its own."""
        repo = self.repos[repo_id]
        proposed = repo.at(f"refs/pr/{number}")
        repo.commit(proposed.files, "main", repo.at("main"), f"{proposed.title} (#{number})")

    def add_token(self, user="me", role="write"):
        """A new token, whose `role` is "write" or "read". A user owns the repos `user/*`."""
        token = f"hf_{os.urandom(17).hex()}"
        self.routes.tokens[token] = (user, role)
        return token

    def log_in(self, user="me", role="write"):
        """Put a new token in HF_TOKEN, and return it."""
        self._monkeypatch.setenv("HF_TOKEN", token := self.add_token(user, role))
        return token

    def expire_tokens(self):
        self.routes.tokens.clear()

    def fail(self, pattern, how, *, times=1, headers=None):
        """Disturb the next `times` requests in whose "METHOD /path" the regex `pattern` occurs.

        `how` is a status to answer with, "drop" to close half-way through the body, "no reply"
        to do the work and then close in silence, or a function to call before answering.
        """
        self._faults.append(Fault(pattern, how, times, headers))

    def recover(self):
        """Forget the faults that are still to come."""
        self._faults.clear()

    def take_fault(self, line):
        for fault in self._faults:
            if fault.times > 0 and re.search(fault.pattern, line):
                fault.times -= 1
                return fault
        return Fault("", None, 0)

    def stop(self):
        """Refuse connections from now on, as with no network."""
        self._server.shutdown()
        self._server.server_close()

    def go_offline(self):
        """Turn on the client's offline mode."""
        self._set("HF_HUB_OFFLINE", True)

    def empty_cache(self):
        """Switch to a new, empty cache, which `cache` then names."""
        self.cache = self._home / f"cache-{os.urandom(4).hex()}"
        self._set("HF_HUB_CACHE", str(self.cache))

    def hf(self, *arguments):
        """Run the real `hf` command against this Hub, and return its standard output."""
        command = [sys.executable, "-m", "huggingface_hub.cli.hf", *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _point_client_here(self):
        from huggingface_hub import close_session, constants, hf_api

        patch = self._monkeypatch
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
                patch.delenv(name)
        patch.setenv("HF_ENDPOINT", self.url)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(hf_api.api, "endpoint", self.url)
        self._set("HF_HOME", str(self._home))
        self._set("HF_TOKEN_PATH", str(self._home / "token"))
        for setting in ("OFFLINE", "DISABLE_IMPLICIT_TOKEN"):
            self._set(f"HF_HUB_{setting}", False)
        # The last two would make requests of their own, one of them to another host.
        for setting in ("XET", "TELEMETRY", "UPDATE_CHECK"):
            self._set(f"HF_HUB_DISABLE_{setting}", True)
        self.empty_cache()
        close_session()

    def _set(self, name, value):
        """The client reads its variables once, so in this process its constants are set too."""
        from huggingface_hub import constants

        self._monkeypatch.setenv(name, value if isinstance(value, str) else str(int(value)))
        self._monkeypatch.setattr(constants, name, value)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A new Hub with no repos, and the client pointed at it with no token and an empty cache."""
    monkeypatch.setattr("zeropoint.hub.client._RETRY_WAITS", (0.0, 0.0, 0.0))
    hub = Hub(tmp_path_factory.mktemp("hf-home"), monkeypatch)
    _forget_peers_client()
    yield hub
    hub.stop()
    _forget_peers_client()


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep that is asked for. None of them is slept."""
    asked = []
    monkeypatch.setattr("time.sleep", asked.append)
    return asked


def _forget_peers_client():
    """transformers keeps a client, with the address that was set when it was first needed."""
    if module := sys.modules.get("transformers.utils.hub"):
        module._hf_api = None
