"""A mock Hugging Face Hub on loopback, from which the real library can download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Serves org/owl, and a gated copy as org/gated. Like some mirrors, it can list files only for `main`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit = {}, "a" * 40
        self.commits_after = {}  # the commit that `main` moves to once a file has been downloaded
        self.starts = []  # the start offset of each download of weights
        self.stall_at, self.released = None, threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if not re.search("/org/(owl|gated)(/|$)", path):
            self._send(401, b"{}", {"x-error-code": "RepoNotFound"})
        elif "/tree/" in path and "/tree/main" not in path:
            self._send(404, b"{}")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(name, data)}
                for name, data in hub.files.items()
            ]
            self._send(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self._send(200, json.dumps({"id": "org/owl", "sha": hub.commit, "siblings": siblings}).encode())
        elif "/gated/" in path:
            self._send(401, b"{}", {"x-error-code": "GatedRepo"})
        else:
            name, start = path.split("/", 5)[5], int(re.sub(r"\D", "", self.headers.get("range", "0")))
            data = hub.files[name]
            if self.command == "GET" and not name.endswith((".json", ".jinja")):
                hub.starts.append(start)
            headers = {"x-repo-commit": hub.commit, "etag": f'"{_tag(name, data)}"'}
            if self.command == "GET":
                hub.commit = hub.commits_after.pop(name, hub.commit)
            self._send(206 if start else 200, data[start:], headers)

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(sent := body[: self.server.stall_at])
            if len(sent) < len(body):
                self.server.released.wait(120)

    def log_message(self, *_):
        pass


def _tag(name, data):
    return (hashlib.sha1 if name.endswith((".json", ".jinja")) else hashlib.sha256)(data).hexdigest()
