"""Sends the tracker's requests to engines. Everything here but `loads` runs on the supervisor's sending thread."""

from stoker.engine_client.compat import Unsupported, find_unsupported
from stoker.engine_client.disagg import can_prefill_for, disaggregate, worth_disaggregating
from stoker.engine_client.recovery import InflightRequest, RequestTracker
from stoker.engine_client.registry import EngineHandle, EngineRegistry, Loads
from stoker.engine_client.router import Router, prefix_keys
from stoker.protocol.output import Failure, aborted
from stoker.protocol.request import EngineRequest, GenerationRequest


class Dispatcher:
    def __init__(self, tracker: RequestTracker, registry: EngineRegistry, *, routing: bool) -> None:
        """Without `routing` there is never more than one engine, so no prompt is hashed."""
        self._tracker = tracker
        self._registry = registry
        self._routing = routing
        self._router = Router()
        self._prefills: dict[str, tuple[EngineHandle, str]] = {}  # each decode request's prefill engine, and id there
        self._previous_prompt: tuple[int, list[bytes]] = (0, [])  # the last request's consumer and last key

    def loads(self) -> Loads:
        """Counts the requests on each engine, including prefill-only ones."""
        return self._tracker.loads() + Loads({engine: len(engine.prefill_rids) for engine in self._registry.engines})

    def send_due(self) -> None:
        while self._tracker.finished:
            finished = self._tracker.finished.popleft()
            self._abort_prefill(finished.rid)
            # The next turn's prompt will include this reply.
            if finished.new_ids and finished.engine and finished.engine in self._registry.engines:
                self._router.remember(finished.engine, prefix_keys(finished.request, finished.new_ids))
        while self._registry.decode_engines and (due := self._tracker.unsent()):
            loads = self.loads() if self._routing else Loads()
            for inflight in due:
                self._send(inflight, loads)
            # If a quarantined request was refused just now, the others can follow.
            if all(inflight.rid in self._tracker for inflight in due):
                break

    def cancel(self, rids: list[str]) -> None:
        by_engine: dict[EngineHandle, list[str]] = {}
        for inflight in self._tracker.cancel(rids):
            assert inflight.engine
            by_engine.setdefault(inflight.engine, []).append(inflight.rid)
            self._abort_prefill(inflight.rid)
        for engine, its_rids in by_engine.items():
            engine.connection.abort(its_rids)
            if engine.info is None:  # A foreign engine does not answer an abort.
                for rid in its_rids:
                    self._tracker.deliver(aborted(rid, "cancelled"), engine)

    def on_crash(self, engine: EngineHandle) -> None:
        """Its requests will be sent again, except prefill-only ones: their decode engines prefill for themselves."""
        for rid, (prefill_engine, _) in list(self._prefills.items()):
            if prefill_engine is engine:
                del self._prefills[rid]
            elif self._tracker.find(rid, engine):
                self._abort_prefill(rid)
        self._router.drop(engine)
        self._tracker.on_crash(engine)

    def _send(self, inflight: InflightRequest, loads: Loads) -> None:
        request = inflight.resumed_request()
        candidates = self._registry.decode_engines
        if inflight.weights:
            candidates = [engine for engine in candidates if engine.weights in ("", inflight.weights)]
        if not candidates:
            self._tracker.deliver(aborted(inflight.rid, "The engine has stopped, and no other has its weights"), None)
            return
        # A request that is pinned to an engine that has died resumes on another.
        candidates = [engine for engine in candidates if engine.rank == request.data_parallel_rank] or candidates
        able = [engine for engine in candidates if not any(find_unsupported(request, engine.spec))]
        if not able:
            unsupported = next(find_unsupported(request, candidates[0].spec))
            self._tracker.deliver(aborted(inflight.rid, _failure(inflight, unsupported)), None)
            return
        if inflight.fingerprint:  # Only these continue the reply with the same bits.
            able = [engine for engine in able if engine.exact_fingerprint == inflight.fingerprint] or able
        engine = able[0]
        try:
            if self._routing:
                keys = prefix_keys(request)
                prompt = (id(inflight.consumer), keys[-1:])
                engine = self._router.choose(able, keys, loads, sibling=prompt == self._previous_prompt)
                self._previous_prompt = prompt
                request = self._start_prefill(request, keys, engine, loads)
                self._router.remember(engine, keys)
                loads[engine] += 1
            inflight.engine = engine
            engine.connection.submit(request, foreign=engine.info is None)
        except (OverflowError, ValueError, TypeError) as error:  # An integer beyond 64 bits is one cause.
            self._abort_prefill(inflight.rid)
            failure = Failure(f"Invalid request: {error}", "refusal")
            self._tracker.deliver(aborted(inflight.rid, failure), inflight.engine)

    def _start_prefill(
        self, request: EngineRequest, keys: list[bytes], decode_engine: EngineHandle, loads: Loads
    ) -> EngineRequest:
        """Sends the prompt to a prefill engine if that is worthwhile. Returns the request for the decode engine."""
        candidates = [engine for engine in self._registry.engines if can_prefill_for(engine, decode_engine)]
        if not candidates or not isinstance(request, GenerationRequest):
            return request
        if not worth_disaggregating(request, self._router.match(decode_engine, keys)):
            return request
        prefill_engine = self._router.choose(candidates, keys, loads)
        request, prefill_request = disaggregate(request, prefill_engine)
        self._prefills[request.rid] = prefill_engine, prefill_request.rid
        prefill_engine.prefill_rids.add(prefill_request.rid)
        prefill_engine.connection.submit(prefill_request)
        self._router.remember(prefill_engine, keys)
        loads[prefill_engine] += 1
        return request

    def _abort_prefill(self, rid: str) -> None:
        if rid in self._prefills:
            engine, prefill_rid = self._prefills.pop(rid)
            engine.prefill_rids.discard(prefill_rid)
            engine.connection.abort([prefill_rid])


def _failure(inflight: InflightRequest, unsupported: Unsupported) -> Failure:
    what = unsupported.description or unsupported.param
    if inflight.last_crash:  # Its first engine accepted it, so the request is not at fault.
        return Failure(f"The engine has stopped, and no other offers {what}")
    message = f"The engine behind this server does not offer {what}"
    return Failure(message, "refusal", unsupported.param, "unsupported_parameter")
