"""The operations of a graph. `docs/numerics.md` defines each one's rounding and order of sums."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS

Floats: TypeAlias = NDArray[np.float32]
Buffer: TypeAlias = int  # an index into `Graph.buffers`; a buffer has one row of floats for each token
# "gelu" is the tanh approximation. "clamped_swiglu" is for gated MLPs, and also changes their up projection.
Activation: TypeAlias = Literal["identity", "silu", "gelu", "sigmoid", "tanh", "erf_gelu", "relu", "clamped_swiglu"]


class Matrix(NamedTuple):
    format: str
    rows: int
    columns: int
    offset: int  # in bytes, within the packed weights
    bias: Floats | None = None
    # In Linear, GatedLinear and AddLinear, a token's adapter adds its `LowRank` for this number to the product.
    target: int = -1


class LowRank(NamedTuple):
    """A LoRA adapter's term for one matrix: b @ diag(scales) @ a. `csrc/cpu/operations.h` has the factors' layout."""

    a: NDArray[np.uint8]
    b: NDArray[np.uint8]
    scales: Floats


class Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


class Scoring(NamedTuple):
    """How a router's scores choose the experts, and weight them."""

    function: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # whether the chosen experts' weights are divided by their sum
    bias: Floats | None = None  # is added to the sigmoids for the choice, but not for the weights
    epsilon: float = 0  # is added to the sum of the sigmoids
    # Experts are chosen only from the best groups. A group's rank is its best score, or its two best sigmoids' sum.
    groups: int = 1
    top_groups: int = 1


SOFTMAX = Scoring()


class KVCache(NamedTuple):
    """One layer's keys and values. With a sliding window they are a ring of blocks in the slot, not in the pool."""

    heads: int
    head_size: int
    bits: int
    window: int = 0
    ring_blocks: int = 0
    offset: int = 0  # in bytes, within the slot or within a block of the pool
    latent: bool = False  # whether the keys are also the values, and are stored only once

    @property
    def head_bytes(self) -> int:
        """The size of one head in one block, in the layout of `csrc/cpu/kernels/kv.h`."""
        if self.bits == 16:
            return (1 if self.latent else 2) * BLOCK_TOKENS * 2 * self.head_size
        # Each token has two scales and a factor in float32, and the first key is also kept in fp16.
        return BLOCK_TOKENS * (2 * self.head_size + 3 * 4) + 2 * self.head_size


class RowLog(NamedTuple):
    """A ring in the slot, with one row for each of the last `LOGGED_TOKENS` positions."""

    width: int
    offset: int


class DeltaState(NamedTuple):
    """One layer's recurrent state in the slot: a matrix for each value head."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    offset: int
    log: RowLog  # the keys, values, decays and betas of draft tokens, from which a later step replays the accepted ones


class Operation:
    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return ()


@dataclass(frozen=True)
class Embed(Operation):
    table: Matrix
    output: Buffer

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)


@dataclass(frozen=True)
class Zeros(Operation):
    output: Buffer


@dataclass(frozen=True)
class InputEmbeds(Operation):
    """Overwrites rows of `x` with the step's input embeddings."""

    x: Buffer


@dataclass(frozen=True)
class GatherRows(Operation):
    """Keeps only the step's selected rows."""

    x: Buffer
    output: Buffer


@dataclass(frozen=True)
class Concat(Operation):
    parts: tuple[tuple[Buffer, int, int], ...]  # each with its first column and its number of columns
    output: Buffer


@dataclass(frozen=True)
class RmsNorm(Operation):
    """Normalizes each group of `len(weight)` columns separately."""

    x: Buffer
    weight: Floats
    epsilon: float
    output: Buffer


@dataclass(frozen=True)
class LayerNorm(Operation):
    x: Buffer
    weight: Floats
    bias: Floats
    epsilon: float
    output: Buffer


@dataclass(frozen=True)
class Pointwise(Operation):
    """Computes activation(pre_scale * x) * post_scale * times + plus. An `x` of one column is broadcast."""

    x: Buffer
    pre_scale: float
    activation: Activation
    post_scale: float
    times: Buffer | None
    plus: Buffer | None
    output: Buffer


@dataclass(frozen=True)
class Clamp(Operation):
    x: Buffer
    low: float
    high: float
    output: Buffer


@dataclass(frozen=True)
class Linear(Operation):
    """Multiplies `x` by each matrix."""

    x: Buffer
    matrices: tuple[Matrix, ...]
    activation: Activation
    outputs: tuple[Buffer, ...]

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return self.matrices


@dataclass(frozen=True)
class GatedLinear(Operation):
    """Computes activation(gate(x)) * up(x)."""

    x: Buffer
    gate: Matrix
    up: Matrix
    activation: Activation
    output: Buffer

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return self.gate, self.up


@dataclass(frozen=True)
class AddLinear(Operation):
    """Adds the product to `residual` in place."""

    x: Buffer
    matrix: Matrix
    residual: Buffer

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


@dataclass(frozen=True)
class HeadLinear(Operation):
    """Multiplies each head of `x` by its own matrix. A matrix with fewer columns takes the start of its head."""

    x: Buffer
    matrices: tuple[Matrix, ...]
    output: Buffer

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return self.matrices


@dataclass(frozen=True)
class Route(Operation):
    """Chooses each token's top-k experts, in order of index, and weights them as `scoring` says, times scales."""

    scores: Buffer
    scales: Floats
    scoring: Scoring
    chosen: Buffer
    weights: Buffer


@dataclass(frozen=True)
class Experts(Operation):
    """Sums the weighted outputs of each token's chosen experts, which are gated MLPs."""

    x: Buffer
    chosen: Buffer
    weights: Buffer
    experts: tuple[Expert, ...]
    activation: Activation
    output: Buffer

    @property
    def weight_matrices(self) -> tuple[Matrix, ...]:
        return tuple(matrix for expert in self.experts for matrix in expert)


@dataclass(frozen=True)
class RopeTable(Operation):
    """Gives each token the cosines and then the sines of position * frequency, times `magnitude`."""

    frequencies: Floats
    axes: tuple[int, ...]  # for each frequency, its column in the step's explicit positions
    magnitude: float
    output: Buffer
    # The magnitude is multiplied by 1 + growth * log(1 + position // period), which scales queries in long contexts.
    growth: float
    period: int


@dataclass(frozen=True)
class Rope(Operation):
    """Rotates each head's dimensions i and i + n in place, for each of the table's n angles."""

    x: Buffer
    table: Buffer
    head_size: int


@dataclass(frozen=True)
class StoreKV(Operation):
    keys: Buffer
    values: Buffer
    cache: KVCache


@dataclass(frozen=True)
class Attention(Operation):
    """A token attends to the earlier ones, and to the later ones of its bidirectional input embeddings."""

    queries: Buffer
    cache: KVCache
    scale: float
    first_position: int  # A key before this position is masked for every query but its own.
    selected_only: bool  # If this is set, only the output's rows that the step selects are defined.
    output: Buffer
    causal: bool = False  # If this is set, no token attends to a later one.
    radius: int = 0  # Unless it is 0, keys that are further from the query, on either side, are masked.
    softcap: float = 0  # Unless it is 0, a score becomes softcap * tanh(score / softcap).
    # [query head][2 * bias_distance + 1]. It is added to the capped score. The middle column is for the query's own
    # key, and those after it are for later keys. The outermost columns also serve all keys beyond them.
    position_bias: Floats | None = None
    sinks: Floats | None = None  # for each query head, a score that joins the softmax but has no value
    # Unless it is 0, every token attends to the keys before this position and to no others, as in cross-attention.
    end_position: int = 0

    @property
    def adjusts_scores(self) -> bool:
        return bool(self.softcap) or self.position_bias is not None

    @property
    def bias_distance(self) -> int:
        return 0 if self.position_bias is None else int(self.position_bias.shape[1]) // 2


@dataclass(frozen=True)
class Convolution(Operation):
    """Convolves each column over the sequence's latest tokens. It keeps their inputs in `log`."""

    x: Buffer
    taps: Floats  # [tap][column], oldest tap first
    bias: Floats | None
    activation: Activation
    log: RowLog
    output: Buffer


@dataclass(frozen=True)
class DeltaRule(Operation):
    """The gated delta rule. A row of `qkv` holds all query heads, then the key heads, then the value heads.

    A head's state decays by exp(rate * softplus(decay + bias)), and its update is scaled by sigmoid(beta).

    With `skips` in place of `beta`, it is Mamba-2's scan. A row of `qkv` then holds x, B and C, which serve as values,
    keys and queries, and are not normalized. The update is the value times softplus(decay + bias), whatever the state
    holds, and skip * value is added to the output.
    """

    qkv: Buffer
    decays: Buffer
    beta: Buffer | None
    state: DeltaState
    key_head_of: tuple[int, ...]  # for each value head
    decay_rates: Floats
    decay_biases: Floats
    skips: Floats | None
    output: Buffer


@dataclass(frozen=True)
class PreviousRows(Operation):
    """Gives each token the previous token's row: from `x` if that is in this step, otherwise from the log."""

    x: Buffer | None
    log: RowLog
    output: Buffer


@dataclass(frozen=True)
class LogRows(Operation):
    x: Buffer
    log: RowLog
