"""Has the runtime sample a step's logits, and verifies the step's drafts."""

from stoker.engine.sampling.logit_processors import LogitProcessorError
from stoker.engine.scheduling.scheduler import Scheduled
from stoker.protocol.output import Failure
from stoker.runtimes.base import Runtime
from stoker.runtimes.sampling import NOT_FINITE, Logits, Sample, SampleRequest


class SpanSampler:
    """Takes one span's positions in order, until a drawn token differs from the draft.

    It also stops at a draft token for which the grammar has no mask by `deadline`.
    """

    def __init__(
        self, scheduled: Scheduled, logits: Logits, hidden: Logits | None, end_row: int, deadline: float | None
    ) -> None:
        """`logits` and `hidden` are those of the whole step. The span's rows end before `end_row`."""
        sequence, span = scheduled
        self.accepted = 0
        self.failed = False
        self._sequence = sequence
        self._logits = logits
        self._hidden = hidden
        self._deadline = deadline
        self._draft = span.tokens[len(span.tokens) - span.num_draft_tokens :]
        self._known = len(sequence.tokens)
        self._end = sequence.computed + len(span.tokens)
        self._row_offset = end_row - self._end
        self._positions: list[int] = []

    def next_requests(self) -> list[SampleRequest]:
        """Returns a request for each position that can be sampled now. There are none once the span is done."""
        if self._positions and not self._continues():
            return []
        sequence, draft = self._sequence, self._draft[self.accepted :]
        self._positions = sequence.ready_positions(self._end)
        try:
            return [sequence.sample_request(at, self._logits[at + self._row_offset], draft) for at in self._positions]
        except LogitProcessorError as error:
            self._fail(Failure(str(error)))
            return []

    def consume(self, samples: list[Sample]) -> bool:
        """Takes the samples of the last requests. Returns whether more positions may follow."""
        for index, sample in enumerate(samples):
            if index and not self._continues():
                return False
            if sample.token == NOT_FINITE:
                self._fail(Failure("the model's logits are not finite", "numerical"))
                return False
            position = self._positions[index]
            hidden = None if self._hidden is None else self._hidden[position + self._row_offset]
            self._sequence.consume(position, sample, hidden)
        return self.accepted < len(self._draft)

    def _continues(self) -> bool:
        """If a token has just been drawn, this accepts the draft token that equals it."""
        sequence = self._sequence
        if len(sequence.tokens) > self._known + self.accepted:
            agrees = self.accepted < len(self._draft) and self._draft[self.accepted] == sequence.tokens[-1]
            if not agrees or not sequence.await_grammar(self._deadline):
                return False
            self.accepted += 1
        return not sequence.finished

    def _fail(self, failure: Failure) -> None:
        self.failed = True
        self._sequence.finish("abort", failure=failure)


def sample_spans(runtime: Runtime, spans: list[SpanSampler]) -> None:
    """One call serves all spans. Only a draft under a grammar or a logit processor needs more, one for each token."""
    while spans:
        requests: list[SampleRequest] = []
        parts = []
        for span in spans:
            if own := span.next_requests():
                parts.append((span, slice(len(requests), len(requests) + len(own))))
                requests += own
        samples = runtime.sample(requests) if requests else []
        spans = [span for span, part in parts if span.consume(samples[part])]
