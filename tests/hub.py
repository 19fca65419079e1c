"""A Hub on the loopback interface, with caches of the test's own."""

import hashlib
import re
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import _http

HANG_UP = -1  # a status: the connection is closed with no answer


class Hub(BaseHTTPRequestHandler):
    """Serves `server.root`/OWNER/REPO/FILE. All repositories share a commit, as forks do.

    `server.revisions` has the commits of other revisions, whose files are in `server.root`/COMMIT.
    """

    commit = None

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        if status := hub.status(self.path):
            return b"" if status == HANG_UP else self.answer(status, hub.error_code)
        owner, repo, _, revision, filename = self.path[1:].split("/", 4)
        path = hub.root / owner / repo / filename
        if commit := hub.revisions.get(unquote(revision)):
            self.commit, path = commit, hub.root / commit / filename
        elif not re.fullmatch("main|[0-9a-f]{40}", revision):
            return self.answer(404, "RevisionNotFound")
        if path.is_file():
            return self.answer(200, content=path.read_bytes())
        code = "EntryNotFound" if (hub.root / owner / repo).is_dir() else "RepoNotFound"
        return self.answer(404, None if hub.is_mirror else code)

    def do_GET(self):
        name, content = Path(self.path).name, self.do_HEAD()
        self.server.sent.append(name)
        self.wfile.write(b"" if name == self.server.cut_short else content)

    def answer(self, status, error_code=None, content=b""):
        self.send_response(status)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", self.commit or self.server.commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *args):
        pass


@contextmanager
def serving_hub(folder, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.commit, server.requests, server.sent = folder / "hub", "a" * 40, [], []
    server.status, server.error_code = lambda path: None, None
    server.is_mirror, server.cut_short, server.revisions = False, None, {}
    server.downloads = folder / "downloads"
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(server.downloads)}
    settings |= {"NIBBLELM_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": settings["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for module in (_http, file_download):  # the client waits between its tries
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def publish(hub, name, path):
    (hub.root / name).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if path.is_dir() else shutil.copy)(path, hub.root / name)


def fetch_as_another_tool(repo_id, filename):
    return Path(hf_hub_download(repo_id, filename))
