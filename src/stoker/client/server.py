"""An HTTP client for a Stoker server. It uses the standard library, and never a proxy."""

import json
import select
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from stoker.errors import RequestError, StokerError
from stoker.models.hub.installed import stored_size, weight_files
from stoker.models.hub.names import match_name
from stoker.system import wait_slice_seconds

_REPLY_TIMEOUT = 10  # for requests that need no model
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # wildcards cannot be connected to


class NoServerError(StokerError):
    """Nothing answers at the address, or something other than Stoker does."""


class ListedModel(msgspec.Struct, frozen=True):
    id: str
    owned_by: str
    max_model_len: int
    aliases: list[str]
    capabilities: list[str]
    kind: str = "model"


class Client:
    def __init__(self, host: str, port: int, api_key: str | None = None) -> None:
        """`host` may be a URL, whose scheme chooses TLS and whose port, if it has one, replaces `port`."""
        scheme, host, port = _split_url(host, port) if "://" in host else ("http", host, port)
        self._address = _LOOPBACK.get(host, host), port
        self.tls = ssl.create_default_context() if scheme == "https" else None
        self.api_key = (api_key or "").strip()
        self.url = ("{}://[{}]:{}" if ":" in host else "{}://{}:{}").format(scheme, *self._address)
        if not self.api_key.isprintable():
            raise StokerError("the API key holds a control character")

    def models(self) -> list[ListedModel]:
        with suppress(msgspec.ValidationError, LookupError, TypeError):
            models = msgspec.convert(self.call("GET", "/v1/models")["data"], list[ListedModel])
            if all(model.owned_by == "stoker" for model in models):
                return models
        raise self._not_stoker()

    def find(self, model: str) -> ListedModel | None:
        """Returns exactly this model, if it is served. A request cannot tell: a single model accepts any name."""
        models = self.models()
        if not (files := _local_weights(model)):
            names = {name: one for one in models for name in (one.id, *one.aliases)}
            return names[found] if (found := match_name(model, names)) else None
        # Many paths have the same last part, and so the same id. Ollama's list adds the size and modification time.
        size = stored_size(Path(model).expanduser())
        modified = max(file.stat().st_mtime for file in files)
        for tag in self.call("GET", "/api/tags")["models"]:
            if tag["size"] == size and abs(datetime.fromisoformat(tag["modified_at"]).timestamp() - modified) < 1e-5:
                return next((one for one in models if one.id == tag["name"]), None)
        return None

    def load(self, model: ListedModel) -> ListedModel:
        """Loads the model, since its context size is not known until then. Tokenizing does so without an admin key."""
        self.call("POST", "/tokenize", {"model": model.id, "content": ""}, timeout=None)
        return next(one for one in self.models() if one.id == model.id)

    def call(self, method: str, path: str, body: Any = None, timeout: float | None = _REPLY_TIMEOUT) -> Any:
        with closing(self.send(method, path, body, timeout=timeout)) as connection, self.reading():
            return json.load(self.response(connection))

    def send(
        self, method: str, path: str, body: Any, priority: str | None = None, timeout: float | None = None
    ) -> HTTPConnection:
        headers = {"content-type": "application/json", "x-api-key": self.api_key, "x-stoker-priority": priority}
        connect = partial(HTTPSConnection, context=self.tls) if self.tls else HTTPConnection
        try:
            connection = connect(*self._address, timeout=_REPLY_TIMEOUT)
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {name: value.encode() for name, value in headers.items() if value})
        except ssl.SSLCertVerificationError as error:
            advice = "--host must be a name in it, and SSL_CERT_FILE must name its authority if that is private"
            problem = error.verify_message.rstrip(".")
            raise StokerError(f"the certificate of {self.url} is not trusted: {problem}; {advice}") from None
        except ssl.SSLError as error:
            advice = "if the server has no --tls-cert, leave https:// out of --host"
            raise StokerError(f"the TLS handshake with {self.url} failed ({error.reason}); {advice}") from None
        except (OSError, HTTPException, UnicodeError):
            raise NoServerError(f"no server answers at {self.url}; start one with: stoker serve MODEL") from None
        connection.sock.settimeout(timeout)
        return connection

    def response(self, connection: HTTPConnection) -> HTTPResponse:
        while (seconds := wait_slice_seconds()) and connection.sock.gettimeout() is None:  # Loading takes minutes.
            if select.select([connection.sock], [], [], seconds)[0]:
                break
        if (response := connection.getresponse()).status == 200:
            return response
        raise self.error(json.load(response))

    def error(self, body: Any) -> StokerError:
        match body:
            case {"error": {"code": "invalid_api_key"}}:
                return StokerError(f"the server at {self.url} needs its API key; set STOKER_API_KEY")
            case {"error": {"code": "https_required"}}:
                return StokerError(f"the server at {self.url} uses TLS; set --host to https{self.url[4:]}")
            case {"error": {"message": str(message), "code": str(code), "type": "invalid_request_error"}}:
                return RequestError(message, code=code)
            case {"error": {"message": str(message), "type": "server_error"}}:
                return StokerError(f"{message} (at {self.url})")
        return self._not_stoker()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException):
            raise NoServerError(f"the server at {self.url} does not answer") from None
        except (json.JSONDecodeError, UnicodeError):
            raise self._not_stoker() from None

    def _not_stoker(self) -> NoServerError:
        return NoServerError(f"the server at {self.url} is not Stoker; set STOKER_PORT to Stoker's port")


def _split_url(url: str, default_port: int) -> tuple[str, str, int]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.path in ("", "/", "/v1"):
            return parts.scheme, parts.hostname, parts.port or default_port
    raise StokerError(f"--host is {url!r}; write it as NAME, https://NAME or https://NAME:PORT")


def _local_weights(model: str) -> list[Path]:
    try:
        path = Path(model).expanduser()
        return weight_files(path) if model and path.exists() else []
    except (OSError, RuntimeError):  # it cannot be a path
        return []
