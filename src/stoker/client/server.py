"""A running server, as another process sees it. It uses the standard library alone, and never a proxy."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import RequestError, StokerError
from stoker.models.hub.installed import stored_size, weight_files

_ANSWER_SECONDS = 10  # for what needs no model
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # a server may listen at these; nobody can dial them


class NoServerError(StokerError):
    """Nothing answers at the address, or something other than Stoker does."""


class ServedModel(msgspec.Struct, frozen=True):
    id: str
    owned_by: str
    max_model_len: int
    aliases: list[str]
    capabilities: list[str]


class Server:
    def __init__(self, host: str, port: int, api_key: str | None = None) -> None:
        self._address = _LOOPBACK.get(host, host), port
        self.api_key = (api_key or "").strip()
        self.url = ("http://[{}]:{}" if ":" in host else "http://{}:{}").format(*self._address)
        if not self.api_key.isprintable():
            raise StokerError("the API key holds a control character")

    def models(self) -> list[ServedModel]:
        with suppress(msgspec.ValidationError, LookupError, TypeError):
            models = msgspec.convert(self.call("GET", "/v1/models")["data"], list[ServedModel])
            if all(model.owned_by == "stoker" for model in models):
                return models
        raise self._foreign()

    def find(self, model: str) -> ServedModel | None:
        """This very model. A request could not tell, since a lone model answers to any name."""
        models = self.models()
        if not (files := _local_weights(model)):
            return next((one for one in models if model in (one.id, *one.aliases)), None)
        # A path is served under its last part, which many share. Ollama's list says more about the files.
        size, modified = stored_size(Path(model).expanduser()), max(file.stat().st_mtime for file in files)
        for tag in self.call("GET", "/api/tags")["models"]:
            if tag["size"] == size and abs(datetime.fromisoformat(tag["modified_at"]).timestamp() - modified) < 1e-5:
                return next((one for one in models if one.id == tag["name"]), None)
        return None

    def load(self, model: ServedModel) -> ServedModel:
        """Only a loaded model's context is certain."""
        return msgspec.convert(self.call("POST", "/v1/models/load", {"model": model.id}, timeout=None), ServedModel)

    def call(self, method: str, path: str, body: Any = None, timeout: float | None = _ANSWER_SECONDS) -> Any:
        with closing(self.send(method, path, body, timeout=timeout)) as connection, self.reading():
            return json.load(self.response(connection))

    def send(
        self, method: str, path: str, body: Any, priority: str | None = None, timeout: float | None = None
    ) -> HTTPConnection:
        headers = {"content-type": "application/json", "x-api-key": self.api_key, "x-stoker-priority": priority}
        try:
            connection = HTTPConnection(*self._address, timeout=_ANSWER_SECONDS)
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {name: value.encode() for name, value in headers.items() if value})
        except (OSError, HTTPException, UnicodeError):
            raise NoServerError(f"no server answers at {self.url}; start one with: stoker serve MODEL") from None
        connection.sock.settimeout(timeout)
        return connection

    def response(self, connection: HTTPConnection) -> HTTPResponse:
        if (response := connection.getresponse()).status == 200:
            return response
        raise self.error(json.load(response))

    def error(self, body: Any) -> StokerError:
        match body:
            case {"error": {"code": "invalid_api_key"}}:
                return StokerError(f"the server at {self.url} wants its API key; set STOKER_API_KEY to it")
            case {"error": {"message": str(message), "code": str(code), "type": "invalid_request_error"}}:
                return RequestError(message, code=code)
            case {"error": {"message": str(message), "type": "server_error"}}:
                return StokerError(f"{message} (at {self.url})")
        return self._foreign()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException):
            raise NoServerError(f"the server at {self.url} does not answer") from None
        except (json.JSONDecodeError, UnicodeError):
            raise self._foreign() from None

    def _foreign(self) -> NoServerError:
        return NoServerError(f"what answers at {self.url} is not Stoker; set STOKER_PORT to the port of one that is")


def _local_weights(model: str) -> list[Path]:
    try:
        return weight_files(path) if model and (path := Path(model).expanduser()).exists() else []
    except (OSError, RuntimeError):  # it cannot be a path
        return []
