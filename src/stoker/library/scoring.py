"""Checks the arguments of `Model.score` and `Model.classify`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from stoker.checks import checked, require_known
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.keywords import Messages, SchedulingKeywords, ScoreKeywords, chat_request, raw_request
from stoker.tasks import scoring
from stoker.tasks.window import Job


def score(
    pipeline: Pipeline, context: Messages, continuations: Any, keywords: Mapping[str, Any]
) -> list[scoring.Score]:
    texts = scoring.check_continuations(continuations)
    if isinstance(context, str):
        require_known(keywords, SchedulingKeywords.__annotations__)
        request = raw_request(checked(context, str, "context"), **keywords)
    else:
        require_known(keywords, ScoreKeywords.__annotations__)
        request = chat_request(context, **keywords)
    return scoring.scores(scoring.submit_continuations(pipeline, request, texts).result())


class Classifier:
    """Classifies any number of chats with the same labels and keywords."""

    def __init__(self, pipeline: Pipeline, labels: Any, keywords: Mapping[str, Any]) -> None:
        require_known(keywords, ScoreKeywords.__annotations__)
        if get_origin(labels) is Literal:
            labels = get_args(labels)
        elif isinstance(labels, Iterable) and not isinstance(labels, str | Mapping):  # An enum is iterable too.
            labels = list(labels)
        self.labels = scoring.check_labels(labels)
        self._pipeline = pipeline
        self._keywords = keywords

    def submit(self, messages: Messages) -> Completion:
        return scoring.submit_labels(self._pipeline, chat_request(messages, **self._keywords), self.labels)

    def job(self, messages: Messages) -> Job[dict[str, float]]:
        completion = self.submit(messages)
        return Job(completion, lambda: scoring.probabilities(completion.result(), self.labels))
