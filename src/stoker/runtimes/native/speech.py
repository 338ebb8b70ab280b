"""The native runtime of a speech model: its encoder, and a decoder whose sequences begin with the encoder's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.graph.operations import Floats
from stoker.runtimes.base import Capabilities, InputEmbeds, Span
from stoker.runtimes.native.backend import Program, Step, StepSequence
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.kv import BlockPool
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.speech import SpeechParts
from stoker.runtimes.native.log_mel import LogMel
from stoker.runtimes.native.runtime import NativeRuntime
from stoker.runtimes.native.weights.plan import WeightPlan
from stoker.runtimes.sizing import blocks_for

_CHUNK_ROWS = 256  # The encoder's buffers for this many rows stay in the processor's caches.
_FRAMES_PER_ROW = 2  # the stride of the second convolution
_CROSS_KV_SECTION = 1


class SpeechRuntime(NativeRuntime):
    def __init__(
        self, plan: WeightPlan[ModelBuilder[Any]], program: Program, pool: BlockPool, capabilities: Capabilities
    ) -> None:
        super().__init__(plan.model, plan.cpu, program, pool, None, capabilities, plan.check_pack)
        assert plan.model.speech
        self._parts = parts = plan.model.speech
        self._cpu = plan.cpu
        self._encoder = plan.compile(parts.encoder)
        self.log_mel = LogMel(plan.cpu, parts.config.num_mel_bins, _FRAMES_PER_ROW * parts.config.max_source_positions)

    def start_encoder(self, samples: Floats) -> "_EncoderPass":
        return _EncoderPass(self._parts, self._cpu, self._encoder, self.log_mel(samples))

    def step(self, spans: Sequence[Span]) -> Floats:
        """Stores the keys and values of the spans' audio positions, and then runs the decoder on their text."""
        first_text = self._parts.config.audio_positions
        audio, text = [], []
        for span in spans:
            count = sum(len(embeds.rows) for embeds in span.input_embeds)
            start = span.state.length + count - first_text
            if count:
                audio.append(span._replace(tokens=span.tokens[:count], logit_rows=0))
            if tokens := span.tokens[count:]:
                positions = self._parts.position_embeds[start : start + len(tokens)]
                text.append(span._replace(tokens=tokens, input_embeds=[InputEmbeds(0, positions)]))
        if audio:
            self._run(audio, _CROSS_KV_SECTION)
        return super().step(text) if text else np.empty((0, self.capabilities.vocab_size), np.float32)


class _EncoderPass:
    """Takes all rows through one section before the next. A row's bits do not depend on how the work is divided."""

    def __init__(self, parts: SpeechParts, cpu: CpuBackend, program: Program, features: Floats) -> None:
        self._parts = parts
        self._program = program
        self._rows = parts.config.max_source_positions
        self._features = np.pad(features, [(1, 1), (0, 0)])
        self._kv = cpu.allocate_kv(blocks_for(self._rows), parts.encoder.block_bytes)
        # A table must cover its step's rows, although the first convolution stores nothing for its frames.
        self._table = np.arange(blocks_for(len(features)), dtype=np.int32) % self._kv.blocks
        self._sweeps = len(parts.encoder_outputs) - 1  # The two convolutions run together.
        self.tokens_left = self._rows
        self.output = np.zeros((parts.config.audio_positions, parts.config.hidden_size), np.float32)

    def advance(self, tokens: int) -> None:
        done = (self._rows - self.tokens_left) * self._sweeps  # rows, counted through all sweeps
        self.tokens_left -= min(tokens, self.tokens_left)
        end = (self._rows - self.tokens_left) * self._sweeps
        while done < end:
            sweep, first = divmod(done, self._rows)
            count = min(end - done, self._rows - first, _CHUNK_ROWS)
            rows = self.output[first : first + count]
            rows[:] = self._run(sweep + 1, first, rows if sweep else self._convolved(first, count))
            done += count

    def _convolved(self, first: int, count: int) -> Floats:
        """Runs the first convolution for these rows, and returns the second one's input."""
        start, end = _FRAMES_PER_ROW * first - 1, _FRAMES_PER_ROW * (first + count)
        frames = self._run(0, 0, _neighbours(self._features[max(start, 0) : end + 2], 1))
        return _neighbours(np.pad(frames, [(1, 0), (0, 0)]) if start < 0 else frames, _FRAMES_PER_ROW)

    def _run(self, section: int, first: int, rows: Floats) -> Floats:
        step = Step(
            range(first, first + len(rows)), [StepSequence(len(rows), first, self._table)], (), [(0, rows, False)]
        )
        self._program.run(step, self._kv, section)
        return self._program.read(self._parts.encoder_outputs[section])


def _neighbours(frames: Floats, stride: int) -> Floats:
    """Returns a convolution's inputs as the rows of a matmul: for each channel, its values in three frames."""
    taps = [frames[tap : len(frames) - 2 + tap : stride] for tap in range(3)]
    return np.stack(taps, 2).reshape(len(taps[0]), -1)
