"""A real `stoker serve` on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import anthropic
import httpx
import ollama
import openai
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from stoker.generation.pipeline import Pipeline
from stoker.server.access import Access
from stoker.server.app import app_for_pipeline, create_app
from stoker.server.models.catalog import Catalog
from tests.fim_models import write_fim_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = "/v1/messages"
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}


def write_long_model(folder):
    """Writes a tiny model that can infill, and whose context lets a stream outlast a test."""
    config = write_fim_model(folder, "qwen") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 65536}))
    return folder


def team_flags(folder, config):
    """Returns the flags for a config file with this text, and for a chat template, which the tiny model lacks."""
    (folder / "stoker.toml").write_text(config)
    (folder / "chat.jinja").write_text("{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}")
    return "--config", folder / "stoker.toml", "--chat-template", folder / "chat.jinja"


def user(content):
    return [{"role": "user", "content": content}]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextmanager
def suspended(processes):
    with ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


def engine_processes():
    """Returns the engines that the tests have started, directly or through other processes."""
    descendants = psutil.Process().children(recursive=True)
    return [process for process in descendants if "stoker.engine" in (process.as_dict(["cmdline"])["cmdline"] or ())]


@contextmanager
def slow_engines():
    """Stops the engines that the tests have started for nine tenths of the time, so that requests last longer."""
    engines = engine_processes()
    done = threading.Event()

    def alternate():
        while not done.wait(0.01):
            with suspended(engines):
                done.wait(0.09)

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def read_until(connection, marker):
    received = b""
    while marker not in received:
        data = connection.recv(4096)
        assert data
        received += data
    return received


class Clients:
    """Each official SDK, and plain HTTP."""

    def __init__(self, url, key="unused"):
        self.url, self.key = url, key
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, headers={"x-api-key": key})
        options = {"api_key": key, "max_retries": 0, "timeout": 120}
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        )
        self.ollama = ollama.Client(url, timeout=120, trust_env=False, headers={"authorization": f"Bearer {key}"})

    def close(self):
        for client in (self.http, self.client, self.anthropic, self.ollama):
            client.close()

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI has retired this route
            return self.client.completions.create(model="any", prompt=prompt, **options)

    def post(self, path, **fields):
        """Python's encoder writes NaN and lone surrogates, as careless clients do."""
        return self.http.post(path, content=json.dumps(fields))

    def open(self, headers=None, **fields):
        """Sends a completion request, and returns its socket without reading from it."""
        address, body = urlsplit(self.url), json.dumps(fields).encode()
        connection = socket.create_connection((address.hostname, address.port), timeout=60)
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: {address.netloc}\r\nx-api-key: {self.key}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"stoker_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def events(self, path, **fields):
        response = self.post(path, stream=True, **fields)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done = (event.removeprefix("data: ") for event in response.text.removesuffix("\n\n").split("\n\n"))
        assert done == "[DONE]"
        return [json.loads(event) for event in events]


class Server(Clients):
    def __init__(self, process, log_file, key):
        self.process, self.log_file = process, log_file
        super().__init__(wait_until(self._announced_url), key)

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        return (found := re.search(r"Serving .* at (\S+)/v1", self.log)) and found[1]

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def engines(self):
        return psutil.Process(self.process.pid).children()


@contextmanager
def serving(folder, *arguments, key=None, environment=None, faulty=False, port=0):
    log_file = folder / "server.log"
    command = [sys.executable, "-m", "stoker", "serve", *map(str, arguments), "--port", str(port)]
    command += ["--api-key", key] if key else []
    environment = os.environ | {name: str(value) for name, value in (environment or {}).items()}
    with log_file.open("w") as log, subprocess.Popen(command, stderr=log, env=environment) as process:
        try:
            with closing(Server(process, log_file, key or "unused")) as server:
                yield server
        finally:
            process.terminate()
    assert faulty or not re.search("Traceback|nanobind: leaked", log_file.read_text())


class RestartableServer:
    """A `Server` that a test can stop, and start again at the same address. It takes the arguments of `serving`."""

    def __init__(self, *arguments, **options):
        self._arguments, self._options, self._stack = arguments, options, ExitStack()
        self.start()
        self._options["port"] = urlsplit(self.url).port

    def __getattr__(self, name):
        return getattr(self._server, name)

    def start(self):
        self._server = self._stack.enter_context(serving(*self._arguments, **self._options))

    def stop(self):
        """Sends SIGTERM, unless the process has ended, and waits for its end."""
        self._stack.close()


@contextmanager
def serving_here(model, access=None):
    """Runs the app on a thread of this process, so that a test can inspect or fake the pipeline."""
    if isinstance(model, Pipeline):
        app = app_for_pipeline(model, access)
    elif isinstance(model, Catalog):
        app = create_app(model, Access())
    else:  # A fake for a catalog and its model.
        lease = SimpleNamespace(find=model.find, close=lambda: None, keep_alive=None)
        app = create_app(SimpleNamespace(lease=lambda *_, **__: lease, pipelines={}), Access())
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with closing(Clients(f"http://127.0.0.1:{listener.getsockname()[1]}")) as clients:
                yield clients
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
