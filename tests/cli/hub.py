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

    Like some mirrors, it cannot list files by `main`'s commit.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit = {}, "a" * 40
        self.revisions = {}  # the commit and the files of each other branch or tag
        self.commits_after = {}  # the commit that `main` moves to once a file has been downloaded
        self.starts = []  # the start offset of each download of weights
        self.peeked = 0  # the bytes that were asked for in ranges with an end
        self.takes_ranges, self.refuses_ranges = True, False
        self.stall_at, self.released = None, threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        view = re.search("/(tree|resolve)/([^/]+)/?(.*)", path)
        revision, name = map(unquote, view.groups()[1:]) if view else ("main", "")
        others = hub.revisions | {commit: (commit, files) for commit, files in hub.revisions.values()}
        commit, files = others.get(revision, (hub.commit, hub.files))
        if not re.search("/org/(owl|owl-assistant|gated)(/|$)", path):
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
        if self.command == "GET":
            hub.starts += [] if name.endswith((".json", ".jinja")) else [start]
            hub.commit = hub.commits_after.pop(name, hub.commit)
        self._send(206 if start else 200, data[start:], headers)

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that wanted a range leaves early.
                self.wfile.write(sent := body[: self.server.stall_at])
            if len(sent) < len(body):
                self.server.released.wait(120)

    def log_message(self, *_):
        pass


def _tag(name, data):
    return (hashlib.sha1 if name.endswith((".json", ".jinja")) else hashlib.sha256)(data).hexdigest()
