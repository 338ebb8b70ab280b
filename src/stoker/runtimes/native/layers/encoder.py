"""The layers of a bidirectional encoder, for text and images."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Program
from stoker.models.families.config import EncoderConfig
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.sizing import blocks_for

Config = TypeVar("Config", bound=EncoderConfig, covariant=True)
_ACTIVATIONS: dict[str, Any] = {"gelu": "erf_gelu", "relu": "relu"}  # the kernels' "gelu" is the tanh form


class EncoderBuilder(Generic[Config]):
    """Uses the decoders' attention kernel, with each sequence passed as bidirectional input embeddings."""

    def __init__(self, config: Config, params: Parameters, program: Program) -> None:
        self.config = config
        self.params = params
        self.program = program
        self._head_size = config.hidden_size // config.num_attention_heads
        self._padding = config.kv_spec.head_size - self._head_size
        self._cache = program.kv_cache(config.kv_spec.heads, config.kv_spec.head_size, 16)
        self._pool = np.empty((0, program.block_bytes), np.uint8)

    def input_embeds(self, width: int) -> int:
        return self.program.input_embeds(self.program.zeros(width))

    def norm(self, x: int, module: str) -> int:
        weight, bias = (self.params.array(f"{module}.{n}", self.config.hidden_size) for n in ("weight", "bias"))
        return self.program.layer_norm(x, weight, bias, self.config.layer_norm_eps)

    def attend(self, x: int, query: str, key: str, value: str) -> int:
        program, linear, hidden = self.program, self.params.linear, self.config.hidden_size
        size, padding = self._head_size, self._padding
        heads = range(self.config.num_attention_heads)
        matrices = [linear(query, hidden, hidden), linear(key, hidden, hidden)]
        q, k, v = program.linear(x, [*matrices, linear(value, hidden, hidden, role="encoder_value")])
        if padding:
            zeros = (program.zeros(padding), 0, padding)
            q, k, v = (program.concat([run for h in heads for run in ((y, h * size, size), zeros)]) for y in (q, k, v))
        attended = program.attend(self._cache, q, k, v, None, size**-0.5)
        return program.concat([(attended, h * (size + padding), size) for h in heads]) if padding else attended

    def add_output(self, x: int, attended: int, module: str) -> int:
        hidden = self.config.hidden_size
        return self.program.add_linear(x, attended, self.params.linear(module, hidden, hidden))

    def add_mlp(self, x: int, normed: int, up: str, down: str) -> int:
        program, linear = self.program, self.params.linear
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        activation = _ACTIVATIONS.get(self.config.hidden_act, "gelu")
        (activated,) = program.linear(normed, [linear(up, inner, hidden)], activation)
        return program.add_linear(x, activated, linear(down, hidden, inner, role="down"))

    def run(
        self, result: int, tokens: Sequence[int], embeds: Sequence[NDArray[np.float32]], selected: Sequence[int] = ()
    ) -> NDArray[np.float32]:
        """Runs whole sequences, each with its own `embeds`. The result is valid until the next run."""
        sequences, input_embeds = [], []
        row = used = 0
        for rows in embeds:
            table = np.arange(used, used + blocks_for(len(rows)), dtype=np.int32)
            sequences.append((len(rows), 0, table, None, 0, 0))
            input_embeds.append((row, rows, True))
            row += len(rows)
            used += len(table)
        if used > len(self._pool):
            self._pool = np.zeros((used, self.program.block_bytes), np.uint8)
        return self.program.run(result, tokens, sequences, selected, self._pool, input_embeds)
