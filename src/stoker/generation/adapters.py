"""A model's LoRA adapters by name. In a server, the names outlast the model's engines."""

import logging
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError, RequestError
from stoker.models.formats.lora import read_lora
from stoker.models.hub.digest import lora_digest
from stoker.models.tokenizers.loading import AdapterChat, read_adapter_chat
from stoker.options import MAX_ADAPTERS
from stoker.protocol.output import EngineOutput, Failure
from stoker.protocol.request import Adapter, GenerationRequest
from stoker.system import wait_for

log = logging.getLogger(__name__)


class Adapters:
    def __init__(self, paths: Mapping[str, str | Path]) -> None:
        # This dict is replaced and never changed, so reading takes no lock. A digest is empty until `load_all`.
        self.by_name = {name: Adapter(str(path), "") for name, path in paths.items()}
        self.chats: dict[str, AdapterChat] = {}  # by path
        self.ever_used = bool(paths)
        self._lock = threading.Lock()

    def find(self, name: str) -> Adapter:
        if (adapter := self.by_name.get(name)) is None:
            known = f"one of {', '.join(self.by_name)}" if self.by_name else "loaded first, with the option lora"
            raise RequestError(f"adapter must be {known}", param="adapter", code="model_not_found")
        return adapter

    def load_all(self, engine: Supervisor) -> None:
        """Loads every adapter into a new engine. If one that has loaded before fails, only a warning is logged."""
        with self._lock:
            for name, known in self.by_name.items():
                try:
                    self._add(engine, name, Path(known.path))
                except ModelError as error:
                    if not known.digest:
                        raise ModelError(f"the adapter {name} cannot be loaded: {error}") from None
                    log.warning("The adapter %s cannot be loaded again: %s", name, error)

    def load(self, engine: Supervisor, name: str, path: Path, *, replace: bool) -> None:
        with self._lock:
            if (old := self.by_name.get(name)) and not replace:
                message = f"The adapter {name} is already loaded; set load_inplace to replace it"
                raise RequestError(message, param="lora_name")
            if not old and len(self.by_name) >= MAX_ADAPTERS:
                raise RequestError(f"A model has at most {MAX_ADAPTERS} adapters; unload one", param="lora_name")
            self._add(engine, name, path)
            self.ever_used = True
            self._release(engine, old)

    def unload(self, engine: Supervisor | None, name: str) -> None:
        with self._lock:
            old = self.by_name.get(name)
            self.by_name = {other: adapter for other, adapter in self.by_name.items() if other != name}
            self._release(engine, old)

    def _add(self, engine: Supervisor, name: str, path: Path) -> None:
        chat, adapter = read_adapter_chat(path), load_adapter(engine, path)
        self.chats[adapter.path] = chat
        self.by_name = self.by_name | {name: adapter}

    def _release(self, engine: Supervisor | None, old: Adapter | None) -> None:
        if engine and old and all(adapter.digest != old.digest for adapter in self.by_name.values()):
            engine.drop_adapter(old.digest)


def load_adapter(engine: Supervisor, path: Path) -> Adapter:
    """Has every decoding engine load the adapter, by a request for no tokens. ModelError says why one cannot."""
    adapter = Adapter(str(path), lora_digest(read_lora(path)))
    ranks: list[int | None] = [*engine.decode_ranks]
    for rank in ranks or [None]:
        request = GenerationRequest(
            rid=secrets.token_hex(16), prompt_ids=[0], max_tokens=0, adapter=adapter, data_parallel_rank=rank
        )
        engine.submit([request], answer := _FirstOutput())
        try:
            wait_for(answer.arrived)
        finally:
            engine.abort([request.rid])  # Once it is accepted, it need not wait for its turn to run.
        if isinstance(answer.problem, EngineError):
            raise answer.problem
        if answer.problem:
            raise ModelError(answer.problem.message)
    return adapter


class _FirstOutput:
    def __init__(self) -> None:
        self.arrived = threading.Event()
        self.problem: Failure | EngineError | None = None

    def on_output(self, output: EngineOutput) -> None:
        self._answer(output.failure)

    def fail(self, error: EngineError) -> None:
        self._answer(error)

    def _answer(self, problem: Failure | EngineError | None) -> None:
        if not self.arrived.is_set():
            self.problem = problem
            self.arrived.set()
