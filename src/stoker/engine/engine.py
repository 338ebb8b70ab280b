"""The engine without its sockets: requests in, rows out."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any, cast

from stoker.engine.base import EngineBase
from stoker.engine.compat.session_table import SessionTable
from stoker.engine.disagg import Split
from stoker.engine.grammar.compiler import GrammarCompiler, grammar_field, grammar_refusal, needs_guide
from stoker.engine.grammar.state import GrammarError, GrammarState
from stoker.engine.kv_cache.blocks import KVBlocks
from stoker.engine.multimodal import EncoderCache
from stoker.engine.sampling.logit_processors import ProcessorError, Processors
from stoker.engine.sampling.logprobs import Logits, NumericalError
from stoker.engine.scheduling.scheduler import Scheduler, Work
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.serving.refusals import require
from stoker.engine.serving.validation import validate
from stoker.engine.speculation.speculator import Speculator
from stoker.errors import RequestError, StokerError
from stoker.protocol.request import PRIORITIES
from stoker.runtimes.base import Runtime, Span, SupportsHiddenStates
from stoker.wire.control import EngineState, Forget
from stoker.wire.messages import ERROR_NUMERICAL, GenerateRequest
from stoker.wire.rows import Load, Row, abort_details

log = logging.getLogger(__name__)


class Engine(EngineBase[Sequence]):
    def __init__(
        self,
        runtime: Runtime,
        end_tokens: frozenset[int],
        speculator: Speculator | None = None,
        *,
        guides: GrammarCompiler | None = None,
        processors: Processors | None = None,
        split: Split | None = None,
        **scheduling: Any,
    ) -> None:
        """`scheduling` holds the scheduler's options."""
        super().__init__()
        self._speculator = speculator
        self.scheduler = Scheduler(runtime, **scheduling)
        self._runtime = runtime
        self._end_tokens = end_tokens
        self._guides = guides
        self._processors = processors or Processors()
        self._split = split or Split()
        self._sessions = SessionTable()
        self._inserter = EncoderCache(runtime)
        # Sequences that wait for another thread: for their grammar, and then for their pages.
        self._preparing: dict[Sequence, Future[GrammarState] | Future[KVBlocks]] = {}
        self._totals: Counter[str] = Counter()

    @property
    def only_waiting(self) -> bool:
        return len(self.live) == len(self._preparing)

    def _take(self, rid: str, request: GenerateRequest) -> list[Row]:
        request, capabilities = self._split.own_part(self._sessions.expand(request)), self._runtime.capabilities
        job, params = validate(request, capabilities, self._end_tokens), request.sampling_params
        if needs_guide(params):
            field = grammar_field(params) or ("stop" if params.stop_strings else "thinking_budget")
            require(self._guides is not None, field, "needs a tokenizer, which this engine lacks")
        sequence = self.live[rid] = Sequence(rid, job, capabilities, self._end_tokens, self._processors.find(request))
        self._sessions.open(rid, request.session_params)
        self._split.open(rid, request)
        if self._guides and needs_guide(params):
            prompt, earlier = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
            self._preparing[sequence] = self._guides.compile(params, sequence.extras.reasoning, prompt, earlier)
            return []
        return self._accept(sequence)

    def _accept(self, sequence: Sequence) -> list[Row]:
        if pages := self._split.fetch(sequence, self.scheduler.cache, self._runtime):
            self._preparing[sequence] = pages
        else:
            self.scheduler.add(sequence)
        return [sequence.report()]

    def _cancel(self, sequence: Sequence) -> Row:
        sequence.finish = abort_details("aborted by the frontend")
        return self._report(sequence)

    def step(self) -> list[Row]:
        return self._collect_prepared() + self._expire() + self._compute()

    def _collect_prepared(self) -> list[Row]:
        rows = []
        for sequence, future in [entry for entry in self._preparing.items() if entry[1].done()]:
            error = future.exception()
            if isinstance(error, RequestError):
                rows += self.refuse(sequence.rid, error)
            elif isinstance(error, StokerError):  # the model has no usable tokenizer
                rows += self.refuse(sequence.rid, RequestError(str(error), param=sequence.grammar_field))
            elif error:  # such as a panic in llguidance, which is no Exception
                log.error("Could not prepare a request: %s", type(error).__name__)
                sequence.finish = abort_details("the engine could not take this request")
                rows.append(self._report(sequence))
            else:
                del self._preparing[sequence]
                if isinstance(prepared := future.result(), GrammarState):
                    sequence.guide = prepared
                    rows += self._accept(sequence)
                else:
                    sequence.branch.received = prepared if prepared.pages else None
                    self.scheduler.add(sequence)
        return rows

    def _expire(self) -> list[Row]:
        now = time.time()
        late = [s for s in self.scheduler.waiting if not s.started and now > (s.extras.start_by or now)]
        for sequence in late:
            sequence.finish = {"type": "length", "length": 0, "expired": True}
        return [self._report(sequence) for sequence in late]

    def _compute(self) -> list[Row]:
        plan = self.scheduler.plan()
        if not plan:
            return []
        speculator = self._speculator if (room := self.scheduler.room_for_drafts(plan)) > 0 else None
        if speculator:
            drafts = speculator.propose([work.sequence for work in plan], room)
            plan = [self.scheduler.with_draft(work, drafts.get(work.sequence, [])) for work in plan]
        spans, started = [self._with_inserts(work) for work in plan], time.perf_counter()
        logits, hidden = self._runtime.step(spans), None
        if speculator:
            speculator.observe(drafted=sum(span.num_draft_tokens for span in spans))
        else:
            self.scheduler.observe(plan, time.perf_counter() - started)
        if any(work.sequence.observations.wants_hidden and work.span.logit_rows for work in plan):
            hidden = cast(SupportsHiddenStates, self._runtime).hidden_states()
        own = slice(0)
        for work in plan:
            own = slice(own.stop, own.stop + work.span.logit_rows)
            self._settle(work, logits[own], None if hidden is None else hidden[own])
        return [self._report(work.sequence) for work in plan if work.sequence.has_news]

    def _with_inserts(self, work: Work) -> Span:
        sequence, span = work
        if not sequence.inlays or (start := sequence.computed) >= sequence.prompt_length:
            return span
        input_embeds = self._inserter.input_embeds(
            sequence.inlays, sequence.branch.salt, start, start + len(span.tokens)
        )
        return span._replace(input_embeds=input_embeds)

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
        def by_class(sequences: list[Sequence]) -> dict[str, int]:
            return {name: sum(sequence.extras.priority == name for sequence in sequences) for name in PRIORITIES}

        scheduler, load = self.scheduler, self.load(0)
        return EngineState(
            running=by_class(scheduler.running),
            waiting=by_class([*scheduler.waiting, *self._preparing]),
            kv_active_pages=load.kv_active_pages,
            kv_cached_pages=scheduler.cache.blocks,
            kv_total_pages=load.kv_total_pages,
            disk_cache_bytes=scheduler.cache.disk.size if scheduler.cache.disk else 0,
            hit_tokens=dict(scheduler.hits),
            computed_tokens=self._totals["computed"],
            drafted_tokens=self._totals["drafted"],
            accepted_tokens=self._totals["accepted"],
            preemptions=scheduler.preemptions,
            viewed_tiles=self._inserter.tiles_viewed,
        )

    def forget(self, what: Forget) -> None:
        self.scheduler.cache.forget(what.token_ids, what.keep, what.cache_salt, what.media)
        self._inserter.forget()
        if self._speculator:
            self._speculator.drafter.forget(what)

    def flush(self) -> None:
        self.scheduler.cache.flush()
        self._inserter.forget()

    def _settle(self, work: Work, logits: Logits, hidden: Logits | None) -> None:
        sequence, span = work
        draft = span.tokens[len(span.tokens) - span.num_draft_tokens :]
        try:
            accepted = sequence.consume(sequence.computed + len(span.tokens) - len(logits), logits, draft, hidden)
        except NumericalError:
            sequence.finish = abort_details("the model's logits are not finite", err_type=ERROR_NUMERICAL)
        except ProcessorError as failure:
            sequence.finish = abort_details(str(failure))
        except GrammarError as failure:
            error = grammar_refusal(sequence.grammar_field, failure)
            sequence.finish = abort_details(str(error), status_code=400, param=error.param, code=error.code)
        else:
            self.scheduler.advance(sequence, len(span.tokens), rejected=len(draft) - accepted)
            self._totals.update(computed=len(span.tokens), drafted=len(draft), accepted=accepted)

    def _report(self, sequence: Sequence) -> Row:
        if sequence.finish:
            del self.live[sequence.rid]
            self._sessions.close(sequence.rid, sequence.tokens)
            self._split.close(sequence, self.scheduler.cache)
            if future := self._preparing.pop(sequence, None):
                future.cancel()
            elif sequence.state is not None or sequence in self.scheduler.waiting:  # taking it may have failed
                self.scheduler.remove(sequence)
            if self._speculator:
                self._speculator.drafter.release(sequence)
        return sequence.report()
