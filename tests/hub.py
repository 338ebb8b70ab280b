"""A mock Hugging Face Hub on loopback, from which the real library can download."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Serves org/owl, also as org/owl-assistant, and a gated copy as org/gated.

    Like some mirrors, it cannot list files by `main`'s commit. It runs inside a `with` statement.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {"org/owl", "org/owl-assistant", "org/gated"}  # They all have the same files.
        self.files, self.commit = {}, "a" * 40
        self.revisions = {}  # the commit and the files of each other branch or tag
        self.commits_after = {}  # the commit that `main` moves to once a file has been downloaded
        self.starts = []  # the start offset of each download of weights
        self.peeked = 0  # the bytes that were asked for in ranges with an end
        self.refusal = None  # a status with which every request is answered
        self.takes_ranges, self.refuses_ranges = True, False
        self.stall_at, self.released = None, threading.Event()  # Weights stop at this byte until they are released.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def add_folder(self, folder):
        self.files |= {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    def environment(self, folder):
        """Returns the variables with which a process knows only this hub, and only the models in `folder`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HOME": str(folder / "user"),  # LM Studio's folder is found from there.
            "OLLAMA_MODELS": str(folder / "ollama"),
            "STOKER_HOME": str(folder / "home"),
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        view = re.search("/(tree|resolve)/([^/]+)/?(.*)", path)
        revision, name = map(unquote, view.groups()[1:]) if view else ("main", "")
        others = hub.revisions | {commit: (commit, files) for commit, files in hub.revisions.values()}
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else hub.commit
        commit, files = others.get(revision, (commit, hub.files))
        if hub.refusal:
            self._send(hub.refusal, b"{}")
        elif not any(f"{path}/".removeprefix("/api/models").startswith(f"/{one}/") for one in hub.repositories):
            self._send(401, b"{}", {"x-error-code": "RepoNotFound"})
        elif "/tree/" in path and revision not in ("main", *others):
            self._send(404, b"{}", {"x-error-code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(name, data)}
                for name, data in files.items()
            ]
            self._send(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self._send(200, json.dumps({"id": "org/owl", "sha": commit, "siblings": siblings}).encode())
        elif "/gated/" in path:
            self._send(401, b"{}", {"x-error-code": "GatedRepo"})
        elif name not in files:
            self._send(404, b"{}", {"x-error-code": "EntryNotFound"})
        else:
            self._send_file(name, files[name], commit)

    def _send_file(self, name, data, commit):
        hub = self.server
        first, _, last = self.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, headers = int(first), {"x-repo-commit": commit, "etag": f'"{_tag(name, data)}"'}
        if last and hub.refuses_ranges:
            self._send(416, b"")
            return
        if last:
            hub.peeked += int(last) + 1 - start
            self._send(*((206, data[start : int(last) + 1]) if hub.takes_ranges else (200, data)), headers)
            return
        is_weights = not name.endswith((".json", ".jinja"))
        if self.command == "GET":
            hub.starts += [start] if is_weights else []
            hub.commit = hub.commits_after.pop(name, hub.commit)
        stall_at = max(0, hub.stall_at - start) if is_weights and hub.stall_at is not None else None
        self._send(206 if start else 200, data[start:], headers, stall_at)

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, body, headers=None, stall_at=None):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that wanted a range leaves early.
                self.wfile.write(body[:stall_at])
                if stall_at is not None and stall_at < len(body):
                    self.server.released.wait(120)
                    self.wfile.write(body[stall_at:])

    def log_message(self, *_):
        pass


def _tag(name, data):
    return (hashlib.sha1 if name.endswith((".json", ".jinja")) else hashlib.sha256)(data).hexdigest()
