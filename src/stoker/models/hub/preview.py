"""Checks a model on the Hub before its weights are downloaded.

Each file's header is fetched into a sparse file of the true size, so that the usual readers can open the model.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.formats.gguf.checkpoint import holds_header, read_header
from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.hub.file_download import CONNECTIONS
from stoker.models.hub.names import HubName
from stoker.models.hub.repository import files_in
from stoker.models.mtp_head import is_mtp_head
from stoker.models.reader import open_checkpoint
from stoker.models.runnable import check_runnable
from stoker.models.tensors import FLOAT_TYPES, MAX_HEADER_BYTES
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.options import EngineOptions
from stoker.system import extend_with_hole

log = logging.getLogger(__name__)

_FIRST_BYTES = 256 << 10
_SETTING_BYTES = 1 << 16


def check_before_download(
    name: HubName, model: str, weights: Sequence[str], snapshot: Path | None, options: EngineOptions | None
) -> None:
    """Raises if no installed runtime can run the model. `snapshot` has its small files, and `model` is its path."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as temporary:
        folder = Path(temporary)
        try:
            if _copy_headers(name, weights, snapshot, folder):
                _check(open_checkpoint(folder / model), options)
        except ModelError as error:
            reason = str(error).replace(f"{folder}{os.sep}", "").replace(f"{folder}: ", "").replace(str(folder), "it")
            raise ModelError(f"{name} was not downloaded: {reason}") from None


def _check(checkpoint: Checkpoint, options: EngineOptions | None) -> None:
    # The graph of quantized safetensors depends on a few of their values, which are zeros here.
    is_quantized = any(isinstance(tensor, QuantizedTensor) for tensor in checkpoint.tensors.values())
    check_runnable(checkpoint, options, builds_graph=not is_quantized)
    if checkpoint.format == "gguf" and not is_mtp_head(checkpoint):
        open_tokenizer(checkpoint)  # Some vocabularies need the llamacpp extra.


def _copy_headers(name: HubName, weights: Sequence[str], snapshot: Path | None, folder: Path) -> bool:
    """Returns whether it worked. The download may still work: a proxy may refuse ranges, and a disk sparse files."""
    try:
        if snapshot:
            for small in files_in(snapshot) - set(weights):
                if (snapshot / small).stat().st_size <= MAX_HEADER_BYTES:  # Other models' weights may lie there too.
                    (folder / small).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(snapshot / small, folder / small)  # A link would need a privilege on Windows.
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(lambda file: _copy_header(name, file, folder), weights))
    except (ModelError, GatedRepoError):
        raise
    except Exception as error:  # huggingface_hub does not wrap its clients' errors
        log.warning("%s cannot be checked before its download: %s", name, " ".join(str(error).split()))
        return False
    return True


def _copy_header(name: HubName, file: str, folder: Path) -> None:
    copy = folder / file
    if not copy.resolve().is_relative_to(folder.resolve()):
        raise ModelError(f"{file} lies outside the repository")
    copy.parent.mkdir(parents=True, exist_ok=True)
    if file.endswith(".onnx"):  # Only ONNX Runtime reads a graph.
        copy.touch()
        return
    url = hf_hub_url(name.repository, file, revision=name.revision)
    if (size := get_hf_file_metadata(url).size) is None:
        raise ConnectionError(f"the size of {file} is not stated")
    limit = min(size, MAX_HEADER_BYTES)
    header = _fetch(url, 0, min(_FIRST_BYTES, limit))
    if file.endswith(".gguf"):
        while len(header) < limit and not holds_header(header):  # A GGUF header does not state its length.
            header += _fetch(url, len(header), min(4 * len(header), limit))
    elif (length := 8 + int.from_bytes(header[:8], "little")) <= limit:
        header += _fetch(url, len(header), length)
    with copy.open("wb") as stream:
        stream.write(header)
        extend_with_hole(stream, size)
    if file.endswith(".gguf"):
        _copy_settings(url, copy, len(header))


def _copy_settings(url: str, copy: Path, copied: int) -> None:
    """GGUF stores some RoPE settings as tensors."""
    tensors = [one for one in read_header(copy)[1] if one.name.startswith("rope_") and one.type in FLOAT_TYPES]
    with copy.open("r+b") as stream:
        for tensor in tensors:
            if tensor.size <= _SETTING_BYTES and tensor.offset + tensor.size > copied:
                stream.seek(tensor.offset)
                stream.write(_fetch(url, tensor.offset, tensor.offset + tensor.size))


def _fetch(url: str, start: int, stop: int) -> bytes:
    """A mirror may ignore the range. Its reply is then read only as far as needed."""
    if start >= stop:
        return b""
    headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}", "accept-encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        hf_raise_for_status(response)
        position, data = start if response.status_code == 206 else 0, bytearray()
        for chunk in response.iter_bytes():
            data += chunk[max(0, start - position) : stop - position]
            position += len(chunk)
            if position >= stop:
                return bytes(data)
    raise ConnectionError(f"{url} ended at byte {position:,}")
