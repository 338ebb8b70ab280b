"""The blocks of a bidirectional encoder, for text and pictures. A value is the number of a buffer in the program."""

from collections.abc import Sequence
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Program
from stoker.models.families.config import Size
from stoker.runtimes.native.kv.blocks import pages_for
from stoker.runtimes.native.weights.parameters import Parameters

ActivationName = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
Epsilon = Annotated[float, msgspec.Meta(gt=0)]


class EncoderConfig(msgspec.Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    quantization_config: None = None

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")


Config = TypeVar("Config", bound=EncoderConfig, covariant=True)


class Encoder(Generic[Config]):
    """Its attention is the decoders', with each sequence as one joint insert. The layers take turns at one cache."""

    def __init__(self, config: Config, parameters: Parameters, program: Program) -> None:
        self.config, self.parameters, self.program = config, parameters, program
        self._head_size = config.hidden_size // config.num_attention_heads
        self._padding = -self._head_size % 16  # the kernel's heads are multiples of 16
        self._cache = program.kv_cache(config.num_attention_heads, self._head_size + self._padding, 16)
        self._pool = np.empty((0, program.block_bytes), np.uint8)

    def given(self, width: int) -> int:
        """The rows that `run` is given."""
        return self.program.input_embeds(self.program.zeros(width))

    def norm(self, x: int, module: str) -> int:
        weight, bias = (self.parameters.vector(f"{module}.{n}", self.config.hidden_size) for n in ("weight", "bias"))
        return self.program.layer_norm(x, weight, bias, self.config.layer_norm_eps)

    def attend(self, x: int, query: str, key: str, value: str) -> int:
        program, linear, hidden = self.program, self.parameters.linear, self.config.hidden_size
        size, padding, heads = self._head_size, self._padding, range(self.config.num_attention_heads)
        matrices = [linear(query, hidden, hidden), linear(key, hidden, hidden)]
        q, k, v = program.linear(x, [*matrices, linear(value, hidden, hidden, role="encoder_value")])
        if padding:
            zeros = (program.zeros(padding), 0, padding)
            q, k, v = (program.concat([run for h in heads for run in ((y, h * size, size), zeros)]) for y in (q, k, v))
        attended = program.attend(self._cache, q, k, v, None, size**-0.5)
        return program.concat([(attended, h * (size + padding), size) for h in heads]) if padding else attended

    def add_output(self, x: int, attended: int, module: str) -> int:
        hidden = self.config.hidden_size
        return self.program.add_linear(x, attended, self.parameters.linear(module, hidden, hidden))

    def add_feed_forward(self, x: int, normed: int, up: str, down: str) -> int:
        program, linear, name = self.program, self.parameters.linear, self.config.hidden_act
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        (activated,) = program.linear(
            normed, [linear(up, inner, hidden)], "erf_gelu" if name == "gelu" else "relu" if name == "relu" else "gelu"
        )
        return program.add_linear(x, activated, linear(down, hidden, inner, role="down"))

    def run(
        self, result: int, tokens: Sequence[int], given: Sequence[NDArray[np.float32]], selected: Sequence[int] = ()
    ) -> NDArray[np.float32]:
        """Whole sequences back to back, each with its `given` rows. The result is valid until the next run."""
        sequences, input_embeds, row, page = [], [], 0, 0
        for rows in given:
            pages = np.arange(page, page + pages_for(len(rows)), dtype=np.int32)
            sequences.append((len(rows), 0, pages, None, 0, 0))
            input_embeds.append((row, rows, True))
            row, page = row + len(rows), page + len(pages)
        if page > len(self._pool):
            self._pool = np.zeros((page, self.program.block_bytes), np.uint8)
        return self.program.run(result, tokens, sequences, selected, self._pool, input_embeds)
