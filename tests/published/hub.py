"""A stand-in for the Hugging Face Hub on loopback, which serves files commit by commit."""

import contextlib
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from models.io.hub_client import OUTAGE_VARIABLE

_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>[^?]+).*")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = {}
        """For each model, the files of each commit, with the latest last."""
        self.failing = set()
        """The names of files that get a 503."""
        self.gated = set()
        """The models whose terms have not been accepted. Only their cards can be read."""
        self.downloads = []
        self.refs = {}
        """Commits by the names of branches and pull requests."""
        self.status = None
        """What every request gets, if it is set."""
        self.answers = threading.Event()
        """While this is clear, requests are taken and never answered."""
        self.answers.set()
        self.num_requests = 0
        self.cuts = {}
        """How many more times the transfer of each file breaks off halfway."""

    def publish(self, name, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return self.commit(name, files)

    def commit(self, name, changes):
        """Add a commit that changes some files. The same history gives the same commits."""
        commits = self.history.setdefault(name, {})
        parent, files = next(reversed(commits.items()), (name, {}))
        commit = hashlib.sha1(repr((parent, sorted(changes.items()))).encode()).hexdigest()
        commits[commit] = files | changes
        return commit

    def edit_cards(self):
        for name in self.history:
            self.commit(name, {"README.md": b"---\nlicense: mit\n---\n# Now with a typo mended\n"})


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        content = self._answer()
        file = self.path.rpartition("/")[2]
        if self.server.cuts.get(file):
            self.server.cuts[file] -= 1
            content = content[: len(content) // 2]
        self.wfile.write(content)

    def _answer(self):
        self.server.num_requests += 1
        self.server.answers.wait()
        if self.server.status:
            return self._send(self.server.status, {})
        if not (match := _FILE.fullmatch(self.path)):
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        name, revision, file = map(unquote, match.groups())
        if file in self.server.failing:
            return self._send(503, {})
        if not (commits := self.server.history.get(name)):
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if name in self.server.gated and file != "README.md":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        commit = next(reversed(commits)) if revision == "main" else revision
        commit = self.server.refs.get(revision, commit)
        if commit not in commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if (content := commits[commit].get(file)) is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append((name, file))
        # The Hub tags large files with their SHA-256, and the others with git's SHA-1.
        tag = (hashlib.sha256 if file.endswith(".safetensors") else hashlib.sha1)(content)
        return self._send(200, {"ETag": f'"{tag.hexdigest()}"', "X-Repo-Commit": commit}, content)

    def _send(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def log_message(self, *_): ...


def use_cache(patch, folder):
    from huggingface_hub import constants

    patch.setenv("HF_HUB_CACHE", str(folder))
    patch.setattr(constants, "HF_HUB_CACHE", str(folder))


@contextlib.contextmanager
def serving(patch, cache):
    """Run a Hub, and point the client of this process and of its children at it."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        # `transformers` keeps a client, which has the address that held when it was first needed.
        patch.setattr("transformers.utils.hub._hf_api", None)
        patch.setenv(OUTAGE_VARIABLE, "")  # So that one test's outage is not the next one's.
        use_cache(patch, cache)
        try:
            yield hub
        finally:
            hub.answers.set()
            hub.shutdown()
