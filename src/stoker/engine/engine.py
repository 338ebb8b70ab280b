"""The generation engine. Each step schedules tokens, runs the model on them and samples."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, cast

import numpy as np

from stoker.checks import require
from stoker.engine.adapters import AdapterCache
from stoker.engine.base import ABORTED, EngineBase
from stoker.engine.compat.session_table import SessionTable
from stoker.engine.disagg import Disaggregation
from stoker.engine.grammar.compiler import Compilation, Compiled, GrammarCompiler, field_to_compile
from stoker.engine.kv_cache.transfer import KVBlocks
from stoker.engine.multimodal import EncoderCache, mrope_positions
from stoker.engine.sampling.logit_processors import LogitProcessors
from stoker.engine.scheduling.scheduler import Scheduled, Scheduler
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.scheduling.span_sampler import SpanSampler, sample_spans
from stoker.engine.shared import IdentityCache
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.validation import validate
from stoker.errors import RequestError, StokerError
from stoker.protocol.engine import EngineState, Forget, Load
from stoker.protocol.output import EngineOutput, Failure
from stoker.protocol.request import PRIORITIES, EngineRequest, GenerationRequest
from stoker.runtimes.base import AudioEncoder, InputEmbeds, Runtime, Span, SupportsHiddenStates
from stoker.runtimes.sampling import Logits

log = logging.getLogger(__name__)

_IDLE_WAIT_SECONDS = 0.002


class Engine(EngineBase[Sequence]):
    def __init__(
        self,
        runtime: Runtime,
        end_tokens: frozenset[int],
        speculator: Speculator | None = None,
        *,
        suppressed: frozenset[int] = frozenset(),
        grammars: GrammarCompiler | None = None,
        processors: LogitProcessors | None = None,
        disagg: Disaggregation | None = None,
        adapters: AdapterCache | None = None,
        step_seconds: float | None = None,
        **scheduler_options: Any,
    ) -> None:
        """A step waits for masks for half of `step_seconds`. A sequence whose mask is later skips steps."""
        super().__init__()
        self.scheduler = Scheduler(runtime, step_seconds=step_seconds, **scheduler_options)
        self._mask_seconds = step_seconds and step_seconds / 2
        self._runtime = runtime
        self._end_tokens = end_tokens
        self._suppressed = np.fromiter(suppressed, np.int32) if suppressed else None
        self._speculator = speculator
        self._grammars = grammars
        self._processors = processors or LogitProcessors()
        self._disagg = disagg or Disaggregation()
        self._adapters = adapters or AdapterCache(runtime)
        self._sessions = SessionTable()
        self._encoder_cache = EncoderCache(runtime)
        # These sequences wait for another thread: first for their grammar, and then for transferred KV blocks.
        self._preparing: dict[Sequence, Future[Compiled] | Future[KVBlocks]] = {}
        self._awaiting_mask: list[Sequence] = []
        self._shared: dict[
            tuple[float, str], IdentityCache
        ] = {}  # It has an entry only while more choices are expected.
        self._totals: Counter[str] = Counter()

    @property
    def blocked(self) -> bool:
        return len(self.live) == len(self._preparing)

    def _add(self, request: EngineRequest) -> list[EngineOutput]:
        if not isinstance(request, GenerationRequest):
            raise RequestError("pool needs an embedding or reranking model", param="pool")
        capabilities = self._runtime.capabilities
        request = self._disagg.for_this_role(self._sessions.expand(request))
        shared = self._shared_by(request)
        request, placeholder_ranges = validate(request, capabilities, self._end_tokens, shared)
        if field := field_to_compile(request):
            require(self._grammars, field, "needs a tokenizer, which this engine lacks")
        processor = self._processors.find(request)
        sequence = Sequence(
            request, placeholder_ranges, capabilities, self._end_tokens, shared, processor, self._suppressed
        )
        sequence.adapter = self._adapters.find(request.adapter)
        self.live[request.rid] = sequence
        self._sessions.open(request)
        self._disagg.open(request)
        if field and self._grammars:
            self._preparing[sequence] = shared.once(Compilation, self._grammars, request.grammar).prepare(request)
            return []
        return self._accept(sequence)

    def _shared_by(self, request: GenerationRequest) -> IdentityCache:
        """The choices of a request arrive in a row, with an equal `created_time`."""
        key = request.created_time, request.prefix_salt
        shared = self._shared.get(key) or IdentityCache()
        self._shared = {key: shared} if request.more_choices else {}
        return shared

    def _accept(self, sequence: Sequence) -> list[EngineOutput]:
        if blocks := self._disagg.fetch(sequence, self.scheduler.cache, self._runtime):
            self._preparing[sequence] = blocks
        else:
            self.scheduler.add(sequence)
        return [sequence.take_output()]

    def _cancel(self, sequence: Sequence) -> EngineOutput:
        sequence.finish("abort", failure=ABORTED)
        return self._take_output(sequence)

    def step(self) -> list[EngineOutput]:
        outputs = self._collect_prepared() if self._preparing else []
        if self._awaiting_mask:
            outputs += self._collect_masks()
        if self.scheduler.waiting:
            outputs += self._expire()
        return outputs + self._compute()

    def _collect_prepared(self) -> list[EngineOutput]:
        outputs = []
        for sequence, future in [entry for entry in self._preparing.items() if entry[1].done()]:
            error = future.exception()
            if isinstance(error, RequestError):
                outputs += self.refuse(sequence.rid, error)
            elif isinstance(error, StokerError):  # The model has no usable tokenizer.
                outputs += self.refuse(sequence.rid, RequestError(str(error), param=field_to_compile(sequence.request)))
            elif error:  # This includes a panic in llguidance, which is not an Exception.
                log.error("Could not prepare a request: %s", type(error).__name__)
                sequence.finish("abort", failure=Failure("the engine could not take this request"))
                outputs.append(self._take_output(sequence))
            else:
                del self._preparing[sequence]
                prepared = future.result()
                if isinstance(prepared, KVBlocks):
                    sequence.cache_handle.received = prepared if prepared.blocks else None
                    self.scheduler.add(sequence)
                else:
                    sequence.grammar, sequence.stop_strings, sequence.words = prepared
                    outputs += self._accept(sequence)
        return outputs

    def _collect_masks(self) -> list[EngineOutput]:
        late = [sequence for sequence in self._awaiting_mask if not sequence.finished]
        self._awaiting_mask = []
        return self._outputs_of(late, deadline=0)

    def _outputs_of(self, sequences: list[Sequence], deadline: float | None) -> list[EngineOutput]:
        outputs = []
        for sequence in sequences:
            if sequence.awaits_grammar and not sequence.await_grammar(deadline):
                self._awaiting_mask.append(sequence)
            if sequence.has_output:
                outputs.append(self._take_output(sequence))
        return outputs

    def _expire(self) -> list[EngineOutput]:
        now = time.time()
        expired = [s for s in self.scheduler.waiting if not s.started and now > (s.request.start_by or now)]
        for sequence in expired:
            sequence.finish("length", expired=True)
        return list(map(self._take_output, expired))

    def _compute(self) -> list[EngineOutput]:
        batch = self.scheduler.schedule()
        if self.scheduler.scheduled_encoder:
            self._run_encoder(*self.scheduler.scheduled_encoder)
        if not batch:
            if self._awaiting_mask and (grammar := self._awaiting_mask[0].grammar):
                grammar.wait(time.monotonic() + _IDLE_WAIT_SECONDS)
            return []
        draft_budget = self.scheduler.draft_budget(batch)
        speculator = self._speculator if draft_budget > 0 else None
        if speculator:
            drafts = speculator.propose([sequence for sequence, _ in batch], draft_budget)
            batch = [self.scheduler.with_draft(one, drafts.get(one.sequence, [])) for one in batch]
        spans = list(map(self._with_input_embeds, batch))
        started = time.perf_counter()  # The token budget must not count the vision encoder's time.
        logits = self._runtime.step(spans)
        if speculator:
            speculator.observe(drafted=sum(span.num_draft_tokens for span in spans))
        else:
            self.scheduler.observe(batch, time.perf_counter() - started)
        deadline = self._mask_seconds and time.monotonic() + self._mask_seconds
        self._sample(batch, logits, deadline)
        sequences = [sequence for sequence, _ in batch]
        reports = [report for one in sequences if one.request.return_progress and (report := one.take_progress())]
        return reports + self._outputs_of(sequences, deadline)

    def _run_encoder(self, sequence: Sequence, tokens: int) -> None:
        if sequence.encoder_pass is None:
            sequence.encoder_pass = cast(AudioEncoder, self._runtime).start_encoder(
                sequence.placeholder_ranges[0].source
            )
        tokens, started = min(tokens, sequence.encoder_pass.tokens_left), time.perf_counter()
        sequence.encoder_pass.advance(tokens)
        self.scheduler.observe_encoder(tokens, time.perf_counter() - started)

    def _with_input_embeds(self, scheduled: Scheduled) -> Span:
        sequence, span = scheduled
        start = sequence.computed
        if not (ranges := sequence.placeholder_ranges):
            return span
        end = start + len(span.tokens)
        if sequence.request.audio is not None:
            encoded = sequence.encoder_pass
            return span._replace(input_embeds=[InputEmbeds(0, encoded.output[start:end])]) if encoded else span
        pending = ranges if start < sequence.prompt_length else []
        sequence.input_embeds = self._encoder_cache.input_embeds(pending, sequence.request.cache_salt, start, end)
        positions = mrope_positions(ranges, start, end) if ranges[0].columns else None
        return span._replace(input_embeds=sequence.input_embeds, positions=positions)

    def _sample(self, batch: list[Scheduled], logits: Logits, deadline: float | None) -> None:
        hidden = None
        alone = len(self.live) == 1
        samplers = []
        rows = 0
        for scheduled in batch:
            sequence, span = scheduled
            if hidden is None and sequence.request.return_hidden_states and span.logit_rows:
                hidden = cast(SupportsHiddenStates, self._runtime).hidden_states()
            sequence.alone = alone
            rows += span.logit_rows
            samplers.append(SpanSampler(scheduled, logits, hidden, rows, deadline))
        sample_spans(self._runtime, samplers)
        for (sequence, span), sampler in zip(batch, samplers, strict=True):
            if not sampler.failed:
                drafted, accepted = span.num_draft_tokens, sampler.accepted
                self.scheduler.advance(sequence, len(span.tokens), rejected=drafted - accepted)
                self._totals["computed"] += len(span.tokens)
                if drafted:
                    sequence.count_draft(drafted, accepted)
                    self._totals.update(drafted=drafted, accepted=accepted)

    def _take_output(self, sequence: Sequence) -> EngineOutput:
        """If the sequence has finished, this also releases all that it holds."""
        if sequence.finished:
            del self.live[sequence.rid]
            self._sessions.close(sequence.rid, sequence.tokens)
            self._disagg.close(sequence, self.scheduler.cache)
            if future := self._preparing.pop(sequence, None):
                future.cancel()
            elif sequence.state is not None or sequence in self.scheduler.waiting:  # Adding it may have failed.
                self.scheduler.remove(sequence)
            if sequence.grammar:
                sequence.grammar.abandon()
            if self._speculator:
                self._speculator.release(sequence)
        return sequence.take_output()

    def load(self, engine_index: int) -> Load:
        scheduler = self.scheduler
        return Load(
            engine_index=engine_index,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            kv_active_pages=min(scheduler.active_blocks(), scheduler.total_blocks),
            kv_total_pages=scheduler.total_blocks,
        )

    def state(self) -> EngineState:
        def by_priority(sequences: list[Sequence]) -> dict[str, int]:
            return {name: sum(sequence.request.priority == name for sequence in sequences) for name in PRIORITIES}

        scheduler = self.scheduler
        return EngineState(
            running=by_priority(scheduler.running),
            waiting=by_priority([*scheduler.waiting, *self._preparing]),
            kv_active_pages=self.load(0).kv_active_pages,
            kv_cached_pages=scheduler.cache.blocks,
            kv_total_pages=scheduler.total_blocks,
            disk_cache_bytes=scheduler.cache.disk.size if scheduler.cache.disk else 0,
            hit_tokens=dict(scheduler.hits),
            computed_tokens=self._totals["computed"],
            drafted_tokens=self._totals["drafted"],
            accepted_tokens=self._totals["accepted"],
            preemptions=scheduler.preemptions,
            viewed_tiles=self._encoder_cache.tiles_encoded,
        )

    def forget(self, what: Forget) -> None:
        self.scheduler.cache.forget(what)
        self._encoder_cache.clear()
        self._shared = {}
        if self._speculator:
            self._speculator.forget(what)

    def drop_adapter(self, digest: str) -> None:
        self._adapters.drop(digest)

    def warm_up(self) -> None:
        super().warm_up()
        if self._grammars:
            with suppress(Exception):  # A request that needs the tokenizer will get the error.
                _ = self._grammars.vocabulary  # Building it holds the GIL.

    def flush(self) -> None:
        self.scheduler.cache.flush()
        self._encoder_cache.clear()
