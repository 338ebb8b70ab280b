"""Embeds or reranks by pooling the hidden states of an encoder or a decoder."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS
from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import find_encoder
from stoker.models.families.text_encoder import Mode, TextEncoderConfig
from stoker.models.families.vision.config import VISION
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.pooling import Pooling
from stoker.options import EngineOptions
from stoker.portable_math import mean_rows, sum_rows
from stoker.runtimes.base import Capabilities, PoolInput, Span
from stoker.runtimes.native.architectures import find_graph
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.encoder import Encoder
from stoker.runtimes.native.layers.text_encoder import TextEncoderBuilder
from stoker.runtimes.native.loading import load_native
from stoker.runtimes.native.placement import choose_gpu
from stoker.runtimes.native.pooling_head import Head, build_head, split_head
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan
from stoker.runtimes.sizing import check_context

log = logging.getLogger(__name__)

# Enough to keep the threads busy between barriers, while the activations still fit the processor's caches.
_STEP_TOKENS = 1024
_POOLS: dict[Mode, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0) + 0,  # The processor decides between 0 and -0, and adding makes both 0.
    "mean": mean_rows,
    "lasttoken": lambda rows: rows[-1],
}


class _Pooler:
    def __init__(self, pooling: Pooling, vocab_size: int, context: int, head: Checkpoint, cpu: CpuBackend) -> None:
        if pooling.warning:
            log.warning("%s: %s", head.path, pooling.warning)
        self._pooling = pooling
        self._head = Head(head, pooling, cpu) if pooling.head else None
        self.task = pooling.task
        self.capabilities = Capabilities(
            vocab_size=vocab_size,
            context=context,
            memory=0,
            block_tokens=BLOCK_TOKENS,
            can_truncate=False,
            runtime="native",
            exact=True,
        )

    def _hidden_states(self, batch: list[PoolInput]) -> Iterator[NDArray[np.float32]]:
        """Yields an array for each input, which is valid until the next is yielded."""
        raise NotImplementedError

    def pool(self, inputs: Sequence[PoolInput]) -> NDArray[np.float32]:
        if not all(0 < len(text.tokens) <= self.capabilities.context for text in inputs):
            raise ValueError(f"an input must have 1 to {self.capabilities.context} tokens")
        vectors = np.empty((len(inputs), self._pooling.dimensions), np.float32)
        for vector, row in zip(vectors, itertools.chain.from_iterable(map(self._pool, _batches(inputs))), strict=True):
            vector[:] = row
            if self._pooling.normalize:
                vector /= np.maximum(np.sqrt(sum_rows(np.square(vector))), 1e-12)
        return vectors

    def _pool(self, batch: list[PoolInput]) -> NDArray[np.float32]:
        pools = [_POOLS[mode] for mode in self._pooling.modes]
        pooled = np.array([np.concatenate([pool(rows) for pool in pools]) for rows in self._hidden_states(batch)])
        return self._head.run(pooled) if self._head else pooled


class EncoderPooler(_Pooler):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, pooling: Pooling) -> None:
        config, body, head = _split_encoder(checkpoint, pooling)
        context = options.context or pooling.max_tokens
        check_context(checkpoint, context, config.max_context)
        if gpu := choose_gpu(options):
            log.warning("%s runs on the CPU, and not on the %s: it is an encoder", checkpoint.path, gpu.name)
        backend = CpuBackend(options.threads)
        plan = WeightPlan(body, backend, partial(_build_encoder, config, pooling), options.weights, config.norm_offset)
        super().__init__(pooling, config.vocab_size, context, head, backend)
        self._model = plan.model
        self._encoder = Encoder(backend, plan.graph, plan.compile())
        self._check_pack = plan.check_pack

    def _hidden_states(self, batch: list[PoolInput]) -> Iterator[NDArray[np.float32]]:
        model = self._model
        tokens = [token for text in batch for token in text.tokens]
        starts = list(itertools.accumulate((len(text.tokens) for text in batch[:-1]), initial=0))
        rows = self._encoder.run(model.output, tokens, [model.embeds_of(text) for text in batch], starts)
        self._check_pack()
        yield from np.split(rows, len(batch) if model.graph.buffers[model.output].gathered else starts[1:])


class DecoderPooler(_Pooler):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, pooling: Pooling) -> None:
        body, head = _split_decoder(checkpoint, pooling)
        self._runtime = load_native(body, structs.replace(options, speculate="off"), headless=True)
        self._last_only = pooling.modes == ("lasttoken",)
        inner = self._runtime.capabilities
        context = min(inner.context, options.context or pooling.max_tokens)
        super().__init__(pooling, inner.vocab_size, context, head, CpuBackend(1))

    def _hidden_states(self, batch: list[PoolInput]) -> Iterator[NDArray[np.float32]]:
        while batch:
            outputs = self._run_some(batch)
            yield from outputs
            batch = batch[len(outputs) :]

    def _run_some(self, batch: Sequence[PoolInput]) -> list[NDArray[np.float32]]:
        """Runs the leading inputs that fit in KV memory, which is at least one."""
        runtime = self._runtime
        step = min(_STEP_TOKENS, runtime.capabilities.max_span_tokens)
        states = [runtime.new_state() for _ in batch]
        try:
            pairs = zip(states, (text.tokens for text in batch), strict=True)
            reserved = list(itertools.takewhile(lambda pair: runtime.reserve(pair[0], len(pair[1])), pairs))
            outputs: list[list[NDArray[np.float32]]] = [[] for _ in reserved]
            for start in range(0, max(len(tokens) for _, tokens in reserved), step):
                spans = {}
                for index, (state, tokens) in enumerate(reserved):
                    if chunk := tokens[start : start + step]:
                        spans[index] = Span(state, chunk, 1 if self._last_only else len(chunk))
                rows = runtime.step(list(spans.values())).copy()
                for index, span in spans.items():
                    own, rows = np.split(rows, [span.logit_rows])
                    outputs[index].append(own)
            return [np.concatenate(parts) for parts in outputs]
        finally:
            for state in states:
                runtime.free(state)


def check_pooler(checkpoint: Checkpoint, options: EngineOptions, pooling: Pooling) -> None:
    """Raises if an encoder's graph, or any model's head, cannot be built. It packs and hashes nothing."""
    parts: list[tuple[Checkpoint, Callable[[Parameters, Graph], object]]] = []
    if find_encoder(checkpoint.config):
        config, body, head = _split_encoder(checkpoint, pooling)
        parts.append((body, partial(_build_encoder, config, pooling)))
    else:
        _, head = _split_decoder(checkpoint, pooling)
    parts.append((head, partial(build_head, head, pooling)))
    for part, build in parts:
        params = Parameters(part, options.weights or "q8", 0)
        try:
            build(params, Graph())
        except ValueError as error:
            raise ModelError(f"{checkpoint.config_file}: unsupported model configuration: {error}") from None
        params.check_all_used()


def decoder_body(checkpoint: Checkpoint, pooling: Pooling) -> Checkpoint:
    """Returns what `load_native` gets of a decoder that pools."""
    return _split_decoder(checkpoint, pooling)[0]


def _split_decoder(checkpoint: Checkpoint, pooling: Pooling) -> tuple[Checkpoint, Checkpoint]:
    """Only texts are pooled, so this leaves out any vision encoder."""
    prefix = "model." if "embed_tokens.weight" in checkpoint.tensors else ""  # A base model is saved without it.
    tensors = {prefix + name: one for name, one in checkpoint.tensors.items() if not name.startswith(f"{VISION}.")}
    config = {key: value for key, value in checkpoint.config.items() if key != VISION}
    return split_head(replace(checkpoint, config=config, tensors=tensors, projector=None), pooling)


def _split_encoder(checkpoint: Checkpoint, pooling: Pooling) -> tuple[TextEncoderConfig, Checkpoint, Checkpoint]:
    family = find_encoder(checkpoint.config)
    assert family
    config = checkpoint.parse_config(family)
    tensors = named_tensors(checkpoint)
    for pattern, replacement in config.renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return config, *split_head(replace(checkpoint, tensors=tensors), pooling)


def _build_encoder(
    config: TextEncoderConfig, pooling: Pooling, params: Parameters, graph: Graph
) -> TextEncoderBuilder[TextEncoderConfig]:
    model = TextEncoderBuilder(config, params, graph, first_only=pooling.modes == ("cls",))
    model.output = find_graph(config.graph)(model)
    graph.mark_output(model.output)
    for module in config.unused:
        params.ignore_module(module)
    return model


def _batches(inputs: Sequence[PoolInput]) -> Iterator[list[PoolInput]]:
    batch: list[PoolInput] = []
    tokens = 0
    for text in inputs:
        if batch and tokens + len(text.tokens) > _STEP_TOKENS:
            yield batch
            batch = []
            tokens = 0
        batch.append(text)
        tokens += len(text.tokens)
    if batch:
        yield batch
