"""The engine without its sockets: requests in, rows out."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

from stoker.engine.grammar.compiler import GuideCompiler, grammar_field, grammar_refusal, needs_guide
from stoker.engine.grammar.guide import GrammarError, Guide
from stoker.engine.logprobs import Logits, NumericalError
from stoker.engine.scheduler import Scheduler, Work
from stoker.engine.sequence import Sequence
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.validation import validate
from stoker.errors import RequestError, StokerError
from stoker.runtimes.base import Runtime
from stoker.wire.control import EngineState, Forget
from stoker.wire.messages import ERROR_NUMERICAL, PRIORITIES, GenerateRequest
from stoker.wire.rows import Load, Row, abort_details, abort_row

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        runtime: Runtime,
        end_tokens: frozenset[int],
        speculator: Speculator | None = None,
        *,
        guides: GuideCompiler | None = None,
        **scheduling: Any,
    ) -> None:
        """`scheduling` holds the scheduler's options."""
        self._speculator = speculator
        self.scheduler = Scheduler(runtime, **scheduling)
        self._runtime = runtime
        self._end_tokens = end_tokens
        self._guides = guides
        self._live: dict[str, Sequence] = {}
        self._compiling: dict[Sequence, Future[Guide]] = {}
        self._totals: Counter[str] = Counter()

    @property
    def idle(self) -> bool:
        return not self._live

    @property
    def only_compiling(self) -> bool:
        return len(self._live) == len(self._compiling)

    def add(self, request: GenerateRequest) -> list[Row]:
        """Answers with an empty row if the request will be served, and with a final one if not.

        For a request with a grammar, that answer comes from a later step.
        """
        rid = request.rid
        if not isinstance(rid, str):
            log.warning("Dropped a request that does not have exactly one id")
            return [row for one in rid or () for row in self.refuse(one, "rid must be one string", param="rid")]
        if rid in self._live:
            return self.refuse(rid, "rid is already in use", param="rid")
        try:
            validate(request, self._runtime.capabilities, self._end_tokens)
            if needs_guide(params := request.sampling_params) and not self._guides:
                raise RequestError("This engine has no tokenizer for grammars", param=grammar_field(params))
        except RequestError as error:
            return self.refuse(rid, str(error), param=error.param, code=error.code)
        sequence = self._live[rid] = Sequence(rid, request, self._runtime.capabilities, self._end_tokens)
        if self._guides and needs_guide(params):
            earlier = sequence.tokens[sequence.prompt_length :]
            self._compiling[sequence] = self._guides.compile(params, sequence.extras.reasoning, earlier)
            return []
        self.scheduler.add(sequence)
        return [sequence.report()]

    def refuse(self, rid: str, message: str, **details: str | None) -> list[Row]:
        """An id gets one final row, so this also ends a live request of the same id."""
        # Some gateways lose the message. A grammar's would quote the request, and logs hold no text.
        log.info(
            "Refused a request: %s", "its grammar is invalid" if details.get("code") == "invalid_grammar" else message
        )
        self.abort([rid])
        return [abort_row(rid, message, status_code=400, **details)]

    def abort(self, rids: list[str]) -> list[Row]:
        rows = []
        for rid in rids:
            if sequence := self._live.get(rid):
                sequence.finish = abort_details("aborted by the frontend")
                rows.append(self._report(sequence))
        return rows

    def step(self) -> list[Row]:
        return self._collect_guides() + self._expire() + self._compute()

    def _collect_guides(self) -> list[Row]:
        rows = []
        for sequence, future in list(self._compiling.items()):
            if not future.done():
                continue
            try:
                sequence.guide = future.result()
            except RequestError as error:
                rows += self.refuse(sequence.rid, str(error), param=error.param, code=error.code)
            except StokerError as error:  # the model has no usable tokenizer
                rows += self.refuse(sequence.rid, str(error), param=sequence.grammar_field)
            else:
                del self._compiling[sequence]
                self.scheduler.add(sequence)
                rows.append(sequence.report())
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
        if self._speculator and (room := self.scheduler.room_for_drafts(plan)) > 0:
            drafts = self._speculator.propose([work.sequence for work in plan], room)
            plan = [self.scheduler.with_draft(work, drafts.get(work.sequence, [])) for work in plan]
            logits = self._runtime.step([work.span for work in plan])
            self._speculator.observe(drafted=len(logits) - len(plan))
        else:
            started = time.perf_counter()
            logits = self._runtime.step([work.span for work in plan])
            self.scheduler.observe(plan, time.perf_counter() - started)
        first = 0
        for work in plan:
            self._settle(work, logits[first : first + work.span.logit_rows])
            first += work.span.logit_rows
        return [self._report(work.sequence) for work in plan if work.sequence.has_news]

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
            waiting=by_class([*scheduler.waiting, *self._compiling]),
            kv_active_pages=load.kv_active_pages,
            kv_cached_pages=scheduler.cache.blocks,
            kv_total_pages=load.kv_total_pages,
            disk_cache_bytes=scheduler.cache.disk.size if scheduler.cache.disk else 0,
            hit_tokens=dict(scheduler.hits),
            computed_tokens=self._totals["computed"],
            drafted_tokens=self._totals["drafted"],
            accepted_tokens=self._totals["accepted"],
            preemptions=scheduler.preemptions,
        )

    def forget(self, what: Forget) -> None:
        self.scheduler.cache.forget(what.token_ids, what.keep, what.cache_salt)
        if self._speculator:
            self._speculator.drafter.forget(what)

    def _settle(self, work: Work, logits: Logits) -> None:
        sequence, span = work
        draft = span.tokens[len(sequence.tokens) - sequence.computed :]
        try:
            accepted = sequence.consume(sequence.computed + len(span.tokens) - len(logits), logits, draft)
        except NumericalError:
            sequence.finish = abort_details("the model's logits are not finite", err_type=ERROR_NUMERICAL)
        except GrammarError as failure:
            error = grammar_refusal(sequence.grammar_field, failure)
            sequence.finish = abort_details(str(error), status_code=400, param=error.param, code=error.code)
        else:
            self.scheduler.advance(sequence, len(span.tokens), rejected=len(draft) - accepted)
            self._totals.update(computed=len(span.tokens), drafted=len(draft), accepted=accepted)

    def _report(self, sequence: Sequence) -> Row:
        if sequence.finish:
            del self._live[sequence.rid]
            if future := self._compiling.pop(sequence, None):
                future.cancel()
            else:
                self.scheduler.remove(sequence)
            if self._speculator:
                self._speculator.drafter.release(sequence)
        return sequence.report()
