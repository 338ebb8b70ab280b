"""One request inside the engine: its tokens, and what it does with logits."""

import itertools
import zlib
from collections import Counter
from typing import Any

from stoker.engine.grammar.compiler import grammar_field
from stoker.engine.grammar.guide import GrammarError, Guide
from stoker.engine.landmarks import find_landmarks
from stoker.engine.logprobs import Logits, NumericalError, Score, score
from stoker.engine.prefix_cache import Branch
from stoker.engine.sampler import Sampler
from stoker.engine.validation import read_extras
from stoker.runtimes.base import Capabilities, State
from stoker.wire.messages import PRIORITIES, GenerateRequest
from stoker.wire.rows import Row

AGING_SECONDS = 30  # of waiting, for each class that a request rises
_arrivals = itertools.count()


class Sequence:
    """The logits at position p follow token p: they score or choose token p + 1."""

    def __init__(self, rid: str, request: GenerateRequest, capabilities: Capabilities, end_tokens: frozenset[int]):
        params = request.sampling_params
        self.rid = rid
        self.tokens = list(request.input_ids or ())
        self.extras = read_extras(params)
        self.prompt_length = len(self.tokens) - self.extras.resumed
        self.grammar_field = grammar_field(params)
        self.guide: Guide | None = None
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
        self.on_disk = 0  # the length to which it is being restored
        self.cached = 0  # the prompt tokens that it did not have to compute
        self.branch = Branch(self.extras.cache_salt)
        if not capabilities.rewinds:
            prompt = self.tokens[: self.prompt_length]
            self.branch.landmarks = find_landmarks(prompt, end_tokens, capabilities.block_tokens)

        wanted = capabilities.context if params.max_new_tokens is None else params.max_new_tokens
        self._max_length = min(self.prompt_length + wanted, capabilities.context)
        self._min_length = self.prompt_length + params.min_new_tokens
        self._stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else end_tokens)
        seed = zlib.crc32(rid.encode()) if params.seed is None else params.seed
        self._sampler = Sampler(params, seed, capabilities.vocab_size, self.tokens[: self.prompt_length])
        for token in self.tokens[self.prompt_length :]:
            self._sampler.record(token)

        self._alternatives = request.top_logprobs_num if request.return_logprob else None
        self._score_from = request.logprob_start_len if request.return_logprob else -1
        self._prompt_scores: list[Score] = []
        self._scores: list[Score] = []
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
        if self._score_from >= 0 and (unscored := self._score_from + len(self._prompt_scores)) < self.prompt_length - 1:
            return unscored
        return len(self.tokens) - 1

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

    def consume(self, first: int, rows: Logits, draft: list[int]) -> int:
        """Use the logits of the positions from `first` on, the last of which follow a draft. Says how much it kept."""
        known, accepted = len(rows) - len(draft), 0
        for position in range(first, first + known):
            self._consume_row(position, rows[position - first])
        for token, logits in zip(draft, rows[known:], strict=True):
            if token != self.tokens[-1]:
                break
            accepted += 1
            if self.finish:
                break
            self._consume_row(len(self.tokens) - 1, logits)
        if draft:
            self._drafted += len(draft)
            self._rounds[accepted] += 1
        return accepted

    def _consume_row(self, position: int, logits: Logits) -> None:
        if position != self.first_wanted:
            return  # earlier output, which a resumed request passes between its scored prompt and its next token
        if position < len(self.tokens) - 1:
            self._prompt_scores.append(score(logits, self.tokens[position + 1], self._alternatives or 0))
            return
        if self.remaining > 0:
            token = self._choose(logits)
            if self._alternatives is not None:
                self._scores.append(score(logits, token, self._alternatives))
            self._sampler.record(token)
            self.tokens.append(token)
            if token in self._stop_ids:
                self.finish = {"type": "stop", "matched": token}
                return
            if self.guide:
                self.guide.accept(token)
                if self.guide.complete:
                    self.finish = {"type": "stop"}
                    return
        if self.remaining <= 0:
            self.finish = {"type": "length", "length": len(self.tokens) - self.prompt_length}

    @property
    def has_news(self) -> bool:
        return self.finish is not None or len(self.tokens) > self._reported

    def report(self) -> Row:
        """A row with everything that has not been reported yet."""
        row = Row(
            rid=self.rid,
            token_ids=self.tokens[self._reported :],
            finish_reason=self.finish["type"] if self.finish else "",
            finish_details=self.finish,
            prompt_tokens=self.prompt_length,
            completion_tokens=len(self.tokens) - self.prompt_length,
            cached_tokens=self.cached,
            verify_rounds=self._rounds.total(),
        )
        if self.finish and self._drafted:
            accepted = sum(depth * rounds for depth, rounds in self._rounds.items())
            by_depth = [self._rounds[depth] for depth in range(1, max(self._rounds) + 1)]
            counts = {"drafted": self._drafted, "accepted": accepted, "rounds": row.verify_rounds}
            row.finish_details = self.finish | {"speculation": counts | {"accepted_by_depth": by_depth}}
            row.mean_accepted = accepted / row.verify_rounds
        if self._scores:
            row.logprobs, row.logprob_ids = [entry.logprob for entry in self._scores], row.token_ids
            if self._alternatives:
                row.top_logprobs = [entry.top_logprobs for entry in self._scores]
                row.top_ids = [entry.top_ids for entry in self._scores]
        if self._score_from >= 0 and self.has_news and row.finish_reason != "abort":
            row.prompt_logprobs = [None, *(entry.logprob for entry in self._prompt_scores)]
            row.prompt_logprob_ids = self.tokens[self._score_from : self.prompt_length]
            if self._alternatives:
                row.prompt_top_logprobs = [None, *(entry.top_logprobs for entry in self._prompt_scores)]
                row.prompt_top_ids = [None, *(entry.top_ids for entry in self._prompt_scores)]
            self._score_from, self._prompt_scores = -1, []
        self._scores, self._reported = [], len(self.tokens)
        return row
