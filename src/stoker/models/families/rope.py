"""The frequencies of rotary position embeddings, with the common scalings."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.models.families.numbers import Coefficient, Fraction, Length, Positive, Theta
from stoker.portable_math import log, power

Kind = Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope", "su", "proportional"]


class Rope(msgspec.Struct, frozen=True):
    """A config's `rope_parameters`, formerly `rope_scaling`."""

    rope_type: Kind | None = None
    type: Kind = "default"  # the older name
    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Length | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Coefficient | None = None
    mscale_all_dim: Coefficient | None = None
    llama_4_scaling_beta: Coefficient | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # Newer configs may have one for each type of layer.
    full_attention: "Rope | None" = None
    sliding_attention: "Rope | None" = None

    @property
    def kind(self) -> Kind:
        kind = self.rope_type or self.type
        return "longrope" if kind == "su" else kind

    def max_context(self, trained: int) -> int:
        """Applies the scaling factor, because some configs state the unscaled length."""
        if self.kind in ("default", "llama3", "longrope"):
            return trained
        return max(trained, int((self.original_max_position_embeddings or trained) * (self.factor or 1)))

    def frequencies(self, size: int, trained: int, context: int) -> NDArray[np.float64]:
        """Returns radians per position for each pair. They depend on `context`, never on a sequence's length."""
        theta = self.rope_theta or 10_000
        factor = self.factor or 1
        original = self.original_max_position_embeddings or trained
        if self.kind == "dynamic":
            theta *= power(factor * max(context, trained) / trained - (factor - 1), size / (size - 2))
        pairs = np.arange(size // 2, dtype=np.float64)
        base: NDArray[np.float64] = np.array([power(theta, -2 * pair / size) for pair in range(size // 2)])
        if self.kind == "longrope":
            divisors = self.long_factor if context > original else self.short_factor
            if len(divisors) != len(pairs):
                raise ValueError(f"longrope needs {len(pairs)} numbers in short_factor and in long_factor")
            return base / np.array(divisors, np.float64)
        if self.kind == "proportional":
            return np.where(pairs < (self.partial_rotary_factor or 1) * size // 2, base / factor, 0)

        # Each pair's share of interpolation, from 0 (unchanged) to 1 (divided by `factor`).
        ramp = np.full_like(pairs, self.kind == "linear")
        if self.kind == "llama3":
            turns = original * base / (2 * math.pi)
            span = self.high_freq_factor - self.low_freq_factor
            ramp = np.clip((self.high_freq_factor - turns) / (span or 1e-9), 0, 1)
        elif self.kind == "yarn":
            low, high = (
                size * log(original / (turns * 2 * math.pi)) / (2 * log(theta))
                for turns in (self.beta_fast or 32, self.beta_slow or 1)
            )
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, size - 1)
            ramp = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return base * (1 - ramp + ramp / factor)

    def magnitude(self, trained: int) -> float:
        """Returns the factor on the cosines and sines."""
        if self.kind not in ("yarn", "longrope"):
            return 1
        if self.attention_factor:
            return self.attention_factor
        if self.kind == "longrope":
            original = self.original_max_position_embeddings or trained
            return math.sqrt(1 + log(max(self.factor or trained / original, 1)) / log(original))
        growth = 0.1 * log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def score_factor(self) -> float:
        """Returns the factor that a scaling puts on latent attention's scores."""
        root = 1 + 0.1 * log(max(self.factor or 1, 1)) * (self.mscale_all_dim or 0)
        return 1 if self.kind == "default" else root * root
