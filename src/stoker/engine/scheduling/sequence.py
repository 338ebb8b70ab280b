"""One request inside the engine: its tokens, its place in the schedule, and what it does with logits."""

import itertools
import time
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from stoker.block_files import MediaRun
from stoker.engine.compat.stop_strings import StopStrings
from stoker.engine.grammar.state import GrammarState, grammar_refusal
from stoker.engine.kv_cache.prefix_cache import CacheHandle, snapshot_positions
from stoker.engine.multimodal import PlaceholderRange
from stoker.engine.sampling.logit_processors import LogitProcessor
from stoker.engine.sampling.logprobs import LogprobsCollector
from stoker.engine.sampling.sampler import Sampler, bias_arrays
from stoker.engine.sampling.timestamps import allowed_tokens
from stoker.engine.sampling.words import Words
from stoker.engine.shared import IdentityCache
from stoker.protocol.output import EngineFinishReason, EngineOutput, Failure, Speculation
from stoker.protocol.request import PRIORITIES, GenerationRequest
from stoker.runtimes.base import AdapterWeights, Capabilities, EncoderPass, InputEmbeds, State
from stoker.runtimes.sampling import Draw, Ids, Logits, Sample, SampleRequest

AGING_SECONDS = 30  # A request rises by one priority each time it has waited this long.
_arrivals = itertools.count()


def _prompt_handle(
    prompt: list[int], ranges: list[PlaceholderRange] | None, capabilities: Capabilities, end_tokens: frozenset[int]
) -> CacheHandle:
    media: list[MediaRun] = [(one.start, one.end - 1, one.content_hash) for one in ranges or ()]
    handle = CacheHandle(prompt, "", media)
    if not capabilities.can_truncate:
        handle.snapshot_at = snapshot_positions(prompt, end_tokens, capabilities.block_tokens)
    return handle


def _stop_tokens(given: list[int] | None, end_tokens: frozenset[int] | None) -> tuple[frozenset[int], Ids]:
    tokens = frozenset(given or ()).union(end_tokens or ())
    return tokens, np.fromiter(tokens, np.int32)


class Sequence:
    """The logits at position p follow token p, so they score or choose token p + 1.

    Until it starts, a sequence shares its tokens and their block keys with the request's other choices.
    """

    def __init__(
        self,
        request: GenerationRequest,
        placeholder_ranges: list[PlaceholderRange],
        capabilities: Capabilities,
        end_tokens: frozenset[int],
        shared: IdentityCache,
        processor: LogitProcessor | None = None,
        suppressed: Ids | None = None,
    ) -> None:
        self.request = request
        self.rid = request.rid
        self.tokens = request.prompt_ids + request.output_ids if request.output_ids else request.prompt_ids
        self.prompt_length = len(request.prompt_ids)
        self.placeholder_ranges = placeholder_ranges
        self.input_embeds: list[InputEmbeds] = []  # those of its last step, whose tile it may be in the middle of
        self.encoder_pass: EncoderPass | None = None  # It has one only until its audio positions are computed.
        self.adapter: AdapterWeights = None
        self.grammar: GrammarState | None = None
        self.stop_strings: StopStrings | None = None
        self.words = Words()
        self.awaits_grammar = False  # Its grammar has yet to take the last token, so it cannot be scheduled.
        self.alone = False  # The engine sets this while it has no other sequence.
        self.finished = False

        # The scheduler changes these.
        self.arrival = next(_arrivals)
        self.priority = PRIORITIES.index(request.priority)  # The lowest number goes first.
        self.waited = 0.0  # the seconds of the steps that skipped it
        self.started = False
        self.admitted_at: float | None = None  # when it first left the queue
        self.state: State | None = None
        self.computed = 0  # the tokens in its state
        self.max_computed = 0  # Preemption resets `computed`, but not this.
        self.expected_hit = 0  # the tokens that the cache held on its arrival
        self.restore_target = 0  # the length to load from disk or from a transfer
        self.cached = 0  # the prompt tokens that it did not have to compute
        common = shared.once(_prompt_handle, request.prompt_ids, placeholder_ranges or None, capabilities, end_tokens)
        self.cache_handle = CacheHandle(self.tokens, request.prefix_salt, common.media, self.prompt_length)
        self.cache_handle.snapshot_at = set(common.snapshot_at)
        if request.logprobs and (scored_from := request.logprobs.prompt_start) > 0:
            self.cache_handle.snapshot_at.add(scored_from)
            self.cache_handle.partial_end = scored_from if scored_from % capabilities.block_tokens else 0
        if not request.output_ids:
            self.cache_handle.keys = common.keys

        max_tokens = capabilities.context if request.max_tokens is None else request.max_tokens
        self._max_length = min(self.prompt_length + max_tokens, capabilities.context)
        self._min_length = self.prompt_length + request.min_tokens
        own_ends = None if request.ignore_eos else end_tokens
        self._stop_ids, self._banned = shared.once(_stop_tokens, request.stop_token_ids, own_ends)
        self._bias = shared.once(bias_arrays, request.logit_bias)
        self._suppressed = suppressed
        self._speech, self._vocab_size = capabilities.speech, capabilities.vocab_size
        self._processor = processor
        self._logprobs = LogprobsCollector(request) if request.logprobs or request.return_hidden_states else None
        self._finish_fields: dict[str, Any] = {}
        self._sent = len(self.tokens)
        self._reported = 0  # the tokens in its last progress report
        self._prefill_seconds: float | None = None
        self._drafted = 0
        self._rounds: Counter[int] = Counter()  # by the number of draft tokens accepted

    def start(self) -> None:
        """Gives the sequence its own tokens and block keys, which it is about to extend."""
        if not self.started:
            self.started = True
            self.tokens = self.cache_handle.tokens = self.tokens.copy()
            self.cache_handle.keys = self.cache_handle.keys.copy()

    @cached_property
    def _sampler(self) -> Sampler:
        """It is made on first use, since penalties take an array as long as the sequence."""
        return Sampler(self.request, self._bias, self._banned, self.words, self._max_length, self._suppressed)

    @property
    def aged_priority(self) -> int:
        return max(0, self.priority - int(self.waited / AGING_SECONDS))

    def sort_key(self) -> tuple[int, int]:
        return self.aged_priority, self.arrival

    @property
    def num_uncomputed(self) -> int:
        """This is 1 while the sequence decodes, and an estimate while it waits."""
        return len(self.tokens) - (max(self.expected_hit, self.max_computed) if self.state is None else self.computed)

    @property
    def in_audio(self) -> bool:
        """Whether its next position is computed from the audio encoder's output."""
        return self._speech is not None and self.computed < self._speech.audio_positions

    @property
    def awaits_encoder(self) -> bool:
        return self.in_audio and (self.encoder_pass is None or self.encoder_pass.tokens_left > 0)

    @property
    def logits_start(self) -> int:
        """The first position whose logits are still needed. No position from there on can come from the cache."""
        last = len(self.tokens) - 1
        return self._logprobs.next_position(last) if self._logprobs else last

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    def draw(self, logits: Logits, draft: list[int]) -> Draw:
        """Describes the draw of the token that follows `draft`. A drafter thus gets the same noise as the model."""
        if speech := self._speech:
            output = self.tokens[self.prompt_length :] + draft
            mask = allowed_tokens(speech, self._vocab_size, self.tokens[self.prompt_length - 1], output)
            return self._sampler.draw(logits, self.tokens, draft, mask)._replace(first_timestamp=speech.first_timestamp)
        allowed = self.grammar.allowed if self.grammar and not draft else None
        return self._sampler.draw(logits, self.tokens, draft, allowed)

    def ready_positions(self, end: int) -> list[int]:
        """Returns the positions before `end` that can be sampled or scored now."""
        last = len(self.tokens) - 1
        if self.grammar or self._processor:  # These take one token at a time.
            end = min(end, last + 1)
        # A resumed request needs no logits between its scored prompt and its next token.
        scored = range(self.logits_start, min(self._logprobs.recorded_end, last, end)) if self._logprobs else ()
        return [*scored, *range(last, end)]

    def sample_request(self, position: int, logits: Logits, draft: list[int]) -> SampleRequest:
        """A position after the last token's assumes that `draft` is right up to there."""
        ahead = position - (len(self.tokens) - 1)
        draw = None
        if 0 <= ahead < self.tokens_left:
            edited = logits
            if self._processor:
                edited = self._processor(logits, self.tokens[: self.prompt_length], self.tokens[self.prompt_length :])
            draw = self.draw(edited, draft[:ahead])
        scoring = self._logprobs.scoring(position, logits, draws=draw is not None) if self._logprobs else None
        return SampleRequest(draw, scoring)

    def consume(self, position: int, sample: Sample, hidden: Logits | None) -> None:
        at_end = position == len(self.tokens) - 1
        drawn = at_end and self.tokens_left > 0
        if self._logprobs:
            self._logprobs.record(position, sample, hidden, drawn=drawn)
        if drawn:
            self.tokens.append(sample.token)
            self._check_stop(sample.token)
        if at_end and self.tokens_left <= 0 and not self.finished and not self.awaits_grammar:
            self.finish("length")

    def count_draft(self, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._rounds[accepted] += 1

    def _check_stop(self, token: int) -> None:
        if token in self._stop_ids:
            self.finish("stop", matched=token)
        elif self.stop_strings and (stop := self.stop_strings.match(token, armed=len(self.tokens) > self._min_length)):
            self.finish("stop", matched=stop)
        elif self.grammar:
            self.grammar.advance(token, last=self.tokens_left <= 0, alone=self.alone)
            self.awaits_grammar = True

    def await_grammar(self, deadline: float | None) -> bool:
        """Returns whether the grammar has taken the last token by this `time.monotonic`. That may end the sequence."""
        if self.grammar and self.awaits_grammar:
            if not self.grammar.wait(deadline):
                return False
            self.awaits_grammar = False
            if error := self.grammar.error:
                self.finish("abort", failure=Failure.refusal(grammar_refusal(self.request.grammar, error)))
            elif self.grammar.complete or self.tokens_left <= 0:
                self.finish("stop" if self.grammar.complete else "length")
        return True

    def finish(self, reason: EngineFinishReason, **fields: Any) -> None:
        """`fields` are further fields of the final `EngineOutput`."""
        self.finished = True
        self._finish_fields = {"finish_reason": reason, **fields}

    @property
    def has_output(self) -> bool:
        due = len(self.tokens) >= self._sent + (self.request.stream_interval or 1)
        return self.finished or (due and not self.awaits_grammar)

    def take_progress(self) -> EngineOutput | None:
        """Returns a report if the prefill has come further than ever before."""
        resumed = len(self.request.output_ids)
        processed = min(self.max_computed, self.prompt_length + resumed)
        if processed == self._reported:
            return None
        self._reported = processed
        return EngineOutput(
            rid=self.rid,
            prompt_tokens=self.prompt_length,
            completion_tokens=resumed,
            cached_tokens=self.cached,
            processed_tokens=processed,
        )

    def take_output(self) -> EngineOutput:
        """Returns all that is new since the last call."""
        output = EngineOutput(
            rid=self.rid,
            token_ids=self.tokens[self._sent :],
            prompt_tokens=self.prompt_length,
            completion_tokens=len(self.tokens) - self.prompt_length,
            cached_tokens=self.cached,
            verify_rounds=self._rounds.total() if self._drafted else 0,
            **self._finish_fields,
        )
        if self._prefill_seconds is None and self.admitted_at and (output.token_ids or self.finished):
            self._prefill_seconds = time.perf_counter() - self.admitted_at
        # A resumed request had its first token earlier, and one without a `created_time` asks for no statistics.
        if self.finished and self.request.created_time and not self.request.output_ids:
            output.prefill_seconds = self._prefill_seconds
        if self.finished and self._drafted:
            output.speculation = Speculation(
                drafted=self._drafted,
                accepted=sum(depth * rounds for depth, rounds in self._rounds.items()),
                rounds=output.verify_rounds,
                accepted_by_depth=[self._rounds[depth] for depth in range(1, max(self._rounds) + 1)],
            )
        if self._logprobs and self.has_output:
            self._logprobs.move_into(output)
        self._sent = len(self.tokens)
        return output
