"""From a request's grammar fields to a `GrammarState`, away from the thread that steps."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING

from stoker.engine.compat.structural_tag import tag_grammar
from stoker.engine.grammar.budget import ReasoningBudget
from stoker.engine.grammar.state import GrammarError, GrammarState
from stoker.errors import RequestError
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.wire.grammars import bounded, compile_safely
from stoker.wire.messages import ReasoningMarkers, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary

GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")
_LONGEST_REASON = 600


def grammar_field(params: SamplingParams) -> str | None:
    return next((field for field in GRAMMAR_FIELDS if getattr(params, field) is not None), None)


def needs_guide(params: SamplingParams) -> bool:
    return grammar_field(params) is not None or params.thinking_budget is not None or bool(params.stop_strings)


class GrammarCompiler:
    """llguidance lets other threads run while it compiles. The tokenizer is read when it is first needed."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._pool = ThreadPoolExecutor(2, "stoker-grammar")

    def compile(
        self, params: SamplingParams, markers: ReasoningMarkers | None, prompt: list[int], earlier_output: list[int]
    ) -> Future[GrammarState]:
        """The future fails with RequestError if the request is at fault."""
        return self._pool.submit(self._guide, params, markers, prompt, earlier_output)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from stoker.engine.grammar.vocabulary import Vocabulary

        return Vocabulary(self._tokenizer(), self._vocab_size, self._end_tokens)

    def _guide(
        self, params: SamplingParams, markers: ReasoningMarkers | None, prompt: list[int], earlier_output: list[int]
    ) -> GrammarState:
        field, budget = grammar_field(params), None
        if params.thinking_budget is not None:
            budget = ReasoningBudget(params.thinking_budget, markers or self._usual_markers(prompt))
        try:
            matcher = compile_safely(partial(self._matcher, field), getattr(params, field)) if field else None
            guide = GrammarState(self._vocabulary, matcher, budget, params.stop_strings)
            for token in earlier_output:
                guide.forced()  # as it was asked the first time
                guide.accept(token)
            guide.allowed()  # the first mask is the slow one, and shows most faults
        except (GrammarError, ValueError, TypeError, RecursionError) as error:
            raise grammar_refusal(field, error) from None
        return guide

    def _usual_markers(self, prompt: list[int]) -> ReasoningMarkers:
        """For a frontend that does not say how the model reasons."""
        tokens = self._vocabulary.tokens
        if b"</think>" not in tokens:
            message = "thinking_budget needs custom_params.reasoning, as this model has no </think> token"
            raise RequestError(message, param="thinking_budget")
        opened = b"".join(tokens[token] for token in prompt[-4:]).rstrip().endswith(b"<think>")
        return ReasoningMarkers("<think>", "</think>", opened, [tokens.index(b"</think>")])

    def _matcher(self, field: str, text: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits
        from llguidance.gbnf_to_lark import any_to_lark

        if field == "json_schema":
            if (schema := json.loads(text)) is not True and not isinstance(schema, dict):
                raise GrammarError("a schema must be an object, or true")
            grammar = LLMatcher.grammar_from_json_schema(bounded({} if schema is True else schema))
        elif field == "regex":
            grammar = LLMatcher.grammar_from_regex(text)
        elif field == "structural_tag":
            grammar = LLMatcher.grammar_from_lark(tag_grammar(text, self._vocabulary.controls))
        else:
            try:
                grammar = LLMatcher.grammar_from_lark(any_to_lark(text))
            except Exception as error:  # the GBNF reader raises plain ones too
                raise GrammarError(str(error)) from None
        # Verbose errors would quote the reply.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary.llguidance, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return matcher


def grammar_refusal(field: str | None, error: Exception) -> RequestError:
    reason = " ".join(str(error).split())[:_LONGEST_REASON]
    return RequestError(f"The grammar cannot be enforced: {reason}", param=field, code="invalid_grammar")
