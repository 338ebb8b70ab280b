"""One request inside the engine: its tokens, and what it does with logits."""

import itertools
import zlib
from collections import Counter
from typing import Any

from stoker.engine.grammar.compiler import grammar_field
from stoker.engine.grammar.state import GrammarError, GrammarState
from stoker.engine.kv_cache.prefix_cache import CacheHandle, find_landmarks
from stoker.engine.sampling.logit_processors import Processor
from stoker.engine.sampling.logprobs import Logits, LogprobsCollector, NumericalError
from stoker.engine.sampling.sampler import Sampler
from stoker.engine.serving.validation import Job
from stoker.protocol.request import PRIORITIES
from stoker.runtimes.base import Capabilities, State
from stoker.wire.rows import Row

AGING_SECONDS = 30  # of waiting, for each class that a request rises
_arrivals = itertools.count()


class Sequence:
    """The logits at position p follow token p: they score or choose token p + 1."""

    def __init__(
        self,
        rid: str,
        job: Job,
        capabilities: Capabilities,
        end_tokens: frozenset[int],
        processor: Processor | None = None,
    ) -> None:
        request, self.extras, self.tokens, self.inlays = job
        params = request.sampling_params
        self.rid = rid
        self.prompt_length = len(self.tokens) - self.extras.resumed
        self.grammar_field = grammar_field(params)
        self.guide: GrammarState | None = None
        self.finish: dict[str, Any] | None = None

        # The scheduler's part.
        self.number = next(_arrivals)
        self.priority = PRIORITIES.index(self.extras.priority)
        self.waited = 0.0  # seconds for which it was passed over
        self.started = False
        self.state: State | None = None
        self.computed = 0
        self.furthest = 0  # the most that it has ever had computed
        self.expected_hit = 0  # what the cache had of it on arrival
        self.stored = 0  # the length to which it is being restored
        self.cached = 0  # the prompt tokens that it did not have to compute
        self.branch = CacheHandle(self.extras.cache_salt, [(i.first, i.end - 1, i.content_hash) for i in self.inlays])
        if not capabilities.can_truncate:
            prompt = self.tokens[: self.prompt_length]
            self.branch.landmarks = find_landmarks(prompt, end_tokens, capabilities.block_tokens)

        wanted = capabilities.context if params.max_new_tokens is None else params.max_new_tokens
        self._max_length = min(self.prompt_length + wanted, capabilities.context)
        self._min_length = self.prompt_length + params.min_new_tokens
        self._stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else end_tokens)
        seed = zlib.crc32(rid.encode()) if params.seed is None else params.seed
        written = [] if request.input_embeds else self.tokens[: self.prompt_length]
        self._sampler = Sampler(params, seed, capabilities.vocab_size, written)
        self._processor = processor
        for token in self.tokens[self.prompt_length :]:
            self._sampler.record(token)

        self.observations = LogprobsCollector(request, self.prompt_length)
        self._row_tokens = params.stream_interval or 1
        self._reported = len(self.tokens)
        self._drafted = 0
        self._rounds: Counter[int] = Counter()  # by the number of tokens accepted

    @property
    def rank(self) -> int:
        """Its class, raised by waiting. The lowest goes first."""
        return max(0, self.priority - int(self.waited / AGING_SECONDS))

    def precedence(self) -> tuple[int, int]:
        return self.rank, self.number

    @property
    def gap(self) -> int:
        """The tokens left to compute; an estimate while it waits."""
        return len(self.tokens) - (max(self.expected_hit, self.furthest) if self.state is None else self.computed)

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. Nothing from there on can come from the cache."""
        return self.observations.first_wanted(len(self.tokens) - 1)

    @property
    def remaining(self) -> int:
        """How many more tokens it may generate."""
        return self._max_length - len(self.tokens)

    def guess(self, logits: Logits, ahead: int) -> int:
        """The token that a drafter's logits give, `ahead` of the next position, with the same random numbers."""
        try:
            return self._choose(logits, ahead)
        except (NumericalError, GrammarError):
            return 0  # any guess is safe

    def _choose(self, logits: Logits, ahead: int = 0) -> int:
        position = len(self.tokens) + ahead
        banned = self._stop_ids if position < self._min_length else frozenset()
        allowed = self.guide.allowed() if self.guide and not ahead else None
        return self._sampler.sample(logits, position, banned, allowed)

    def consume(self, first: int, rows: Logits, draft: list[int], hidden: Logits | None = None) -> int:
        """Use the logits of the positions from `first` on, the last of which follow a draft. Says how much it kept."""
        known, accepted = len(rows) - len(draft), 0
        for index, logits in enumerate(rows):
            if index >= known:
                if draft[index - known] != self.tokens[-1]:
                    break
                accepted += 1
                if self.finish:
                    break
            self._consume_row(first + index, logits, None if hidden is None else hidden[index])
        if draft:
            self._drafted += len(draft)
            self._rounds[accepted] += 1
        return accepted

    def _consume_row(self, position: int, logits: Logits, hidden: Logits | None) -> None:
        if position != self.first_wanted:
            return  # earlier output, which a resumed request passes between its scored prompt and its next token
        self.observations.see(position, logits, hidden, self.tokens)
        if position < len(self.tokens) - 1:
            return
        if self.remaining > 0:
            edit, split = self._processor, self.prompt_length
            token = self._choose(edit(logits, self.tokens[:split], self.tokens[split:]) if edit else logits)
            self.observations.see_choice(logits, token)
            self._sampler.record(token)
            self.tokens.append(token)
            if token in self._stop_ids:
                self.finish = {"type": "stop", "matched": token}
                return
            if self.guide:
                self.guide.accept(token)
                if self.guide.stop_match and len(self.tokens) > self._min_length:
                    self.finish = {"type": "stop", "matched": self.guide.stop_match}
                    return
                if self.guide.complete:
                    self.finish = {"type": "stop"}
                    return
        if self.remaining <= 0:
            self.finish = {"type": "length", "length": len(self.tokens) - self.prompt_length}

    @property
    def has_news(self) -> bool:
        return self.finish is not None or len(self.tokens) >= self._reported + self._row_tokens

    def report(self) -> Row:
        """A row with everything that has not been reported yet."""
        row = Row(
            rid=self.rid,
            token_ids=self.tokens[self._reported :],
            finish_reason=self.finish["type"] if self.finish else "",
            finish_details=self.finish and self.finish | self.observations.details(),
            prompt_tokens=self.prompt_length,
            completion_tokens=len(self.tokens) - self.prompt_length,
            cached_tokens=self.cached,
            verify_rounds=self._rounds.total(),
        )
        if row.finish_details and self._drafted:
            accepted = sum(depth * rounds for depth, rounds in self._rounds.items())
            by_depth = [self._rounds[depth] for depth in range(1, max(self._rounds) + 1)]
            counts = {"drafted": self._drafted, "accepted": accepted, "rounds": row.verify_rounds}
            row.finish_details["speculation"] = counts | {"accepted_by_depth": by_depth}
            row.mean_accepted = accepted / row.verify_rounds
        if self.has_news:
            self.observations.fill(row, self.tokens)
        self._reported = len(self.tokens)
        return row
