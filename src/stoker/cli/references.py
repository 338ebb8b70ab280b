"""The implementations that `stoker compare` runs beside Stoker. They need the extra `bench`."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

from stoker.errors import StokerError
from stoker.models.checkpoint import Checkpoint
from stoker.models.extras import install_command


class Reference(Protocol):
    name: str

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids, with BOS if the model takes one."""

    def logits(self, tokens: list[int]) -> Iterator[NDArray[np.float32]]:
        """Yields the row that follows each token."""


def open_reference(checkpoint: Checkpoint) -> Reference:
    """Imports the library, but loads no weights yet."""
    return _LlamaCpp(checkpoint) if checkpoint.format == "gguf" else _Transformers(checkpoint)


def _import(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise StokerError(f"comparing needs {module}; to add it, run: {install_command('bench')}") from None


class _LlamaCpp:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._library = _import("llama_cpp")
        _import("stoker.models.formats.gguf.llamacpp").start()  # This keeps llama.cpp's log off the terminal.
        self._file = str(checkpoint.weight_files[0])
        self.name = f"llama.cpp (llama-cpp-python {self._library.__version__})"

    def tokenize(self, text: str) -> list[int]:
        vocabulary = self._library.Llama(self._file, vocab_only=True, verbose=False)
        return list(vocabulary.tokenize(text.encode(), special=True))

    def logits(self, tokens: list[int]) -> Iterator[NDArray[np.float32]]:
        model = self._library.Llama(self._file, n_ctx=len(tokens) + 1, logits_all=True, verbose=False)
        model.eval(tokens)
        yield from model.scores[: len(tokens)]


class _Transformers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._torch, self._library = _import("torch"), _import("transformers")
        self._folder = checkpoint.path
        # In float32, an 8-bit checkpoint takes four times its size.
        self._dtype = "float32" if 4 * checkpoint.stored_size < psutil.virtual_memory().available else "bfloat16"
        self.name = f"transformers {self._library.__version__} in {self._dtype}"
        self._library.logging.disable_progress_bar()

    def tokenize(self, text: str) -> list[int]:
        return list(self._library.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False).encode(text))

    def logits(self, tokens: list[int]) -> Iterator[NDArray[np.float32]]:
        config = self._library.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        is_text_model = type(config) in self._library.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = self._library.AutoModelForCausalLM if is_text_model else self._library.AutoModelForImageTextToText
        model = kind.from_pretrained(self._folder, dtype=self._dtype, trust_remote_code=False)
        with self._torch.inference_mode():
            logits = model(self._torch.tensor([tokens])).logits[0]
        for row in logits:
            yield row.float().numpy()
