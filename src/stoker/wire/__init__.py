"""The frontend-engine wire, for both of its sides: TokenSpeed-compatible msgpack over ZeroMQ.

The CONTROL requests and their replies are in `stoker.wire.control`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.protocol.engine import Load
from stoker.wire.codec import Abort, UndecodableError, decode_input, decode_output, encode_input, encode_output
from stoker.wire.handshake import Addresses, Greeting, Init, Registration
from stoker.wire.messages import (
    ENGINE_DEAD,
    GenerateRequest,
    MediaItem,
    MultimodalInputs,
    OutputBatch,
    Row,
    SamplingParams,
    SessionParams,
    to_batch,
    to_rows,
)
from stoker.wire.tensors import Tensor, read_tensor

__all__ = [
    "ENGINE_DEAD", "Abort", "Addresses", "EngineLink", "FrontendGoneError", "FrontendLink", "GenerateRequest",
    "Greeting", "Init", "Load", "MediaItem", "MultimodalInputs", "OutputBatch", "Registration", "Row", "SamplingParams",
    "SessionParams", "Tensor", "UndecodableError", "decode_input", "decode_output", "encode_input", "encode_output",
    "read_tensor", "to_batch", "to_rows",
]  # fmt: skip

if TYPE_CHECKING:
    from stoker.wire.engine_link import EngineLink, FrontendGoneError
    from stoker.wire.frontend_link import FrontendLink
else:
    # A program that needs only the messages does not load ZeroMQ.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stoker.wire' has no attribute {name!r}")
        return getattr(import_module(f"stoker.wire.{'frontend' if name == 'FrontendLink' else 'engine'}_link"), name)
