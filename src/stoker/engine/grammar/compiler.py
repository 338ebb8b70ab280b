"""Compiles a request's grammar, thinking budget and stop strings, off the engine's thread."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING

from stoker.engine.compat.stop_strings import StopStrings
from stoker.engine.compat.structural_tag import tag_grammar
from stoker.engine.grammar.state import GrammarError, GrammarState, ReasoningBudget
from stoker.errors import RequestError
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.lark import compile_safely, limit_whitespace
from stoker.protocol.request import GenerationRequest, ReasoningMarkers

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary

_MAX_REASON_LENGTH = 600
Compiled = tuple[GrammarState | None, StopStrings | None]


def field_to_compile(request: GenerationRequest) -> str | None:
    """Returns the name of a field that needs the compiler, if the request has one."""
    if request.grammar:
        return request.grammar.kind
    if request.stop:
        return "stop"
    return None if request.thinking_budget is None else "thinking_budget"


class GrammarCompiler:
    """llguidance releases the GIL while it compiles. The tokenizer is read when it is first needed."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._pool = ThreadPoolExecutor(2, "stoker-grammar")

    def compile(self, request: GenerationRequest) -> Future[Compiled]:
        """The future fails with RequestError if the request is at fault."""
        return self._pool.submit(lambda: (self._grammar_state(request), self._stop_strings(request)))

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from stoker.engine.grammar.vocabulary import Vocabulary

        return Vocabulary(self._tokenizer(), self._vocab_size, self._end_tokens)

    def _grammar_state(self, request: GenerationRequest) -> GrammarState | None:
        budget = matcher = None
        if request.thinking_budget is not None:
            markers = request.reasoning or self._default_markers(request.prompt_ids)
            budget = ReasoningBudget(request.thinking_budget, markers)
        elif request.grammar is None:
            return None
        try:
            if request.grammar:
                matcher = compile_safely(partial(self._matcher, request.grammar.kind), request.grammar.text)
            state = GrammarState(self._vocabulary, matcher, budget)
            for token in request.output_ids:
                state.forced()  # This call can drop the budget, as it did when the token was first generated.
                state.accept(token)
            state.allowed()  # The first mask is the slowest, and it shows most errors.
        except (GrammarError, ValueError, TypeError, RecursionError) as error:
            raise grammar_refusal(request, error) from None
        return state

    def _stop_strings(self, request: GenerationRequest) -> StopStrings | None:
        if not request.stop:
            return None
        stops = StopStrings(request.stop, self._vocabulary.tokens)
        for token in request.output_ids:
            stops.match(token, armed=False)
        return stops

    def _default_markers(self, prompt: list[int]) -> ReasoningMarkers:
        """These apply if the frontend does not say how the model marks its reasoning."""
        tokens = self._vocabulary.tokens
        if b"</think>" not in tokens:
            message = "thinking_budget needs custom_params.reasoning, as this model has no </think> token"
            raise RequestError(message, param="thinking_budget")
        opened = b"".join(tokens[token] for token in prompt[-4:]).rstrip().endswith(b"<think>")
        return ReasoningMarkers("<think>", "</think>", opened, [tokens.index(b"</think>")])

    def _matcher(self, kind: str, text: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits
        from llguidance.gbnf_to_lark import any_to_lark

        if kind == "json_schema":
            schema = json.loads(text)
            if schema is not True and not isinstance(schema, dict):
                raise GrammarError("a schema must be an object, or true")
            grammar = LLMatcher.grammar_from_json_schema(limit_whitespace({} if schema is True else schema))
        elif kind == "regex":
            grammar = LLMatcher.grammar_from_regex(text)
        elif kind == "structural_tag":
            grammar = LLMatcher.grammar_from_lark(tag_grammar(text, self._vocabulary.controls))
        else:
            try:
                grammar = LLMatcher.grammar_from_lark(any_to_lark(text))
            except Exception as error:  # The GBNF reader has no error class of its own.
                raise GrammarError(str(error)) from None
        limits = LLParserLimits(verbose_errors=False)  # Verbose errors would quote the reply.
        return LLMatcher(self._vocabulary.llguidance, grammar, log_level=0, limits=limits)


def grammar_refusal(request: GenerationRequest, error: Exception) -> RequestError:
    reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
    field = request.grammar.kind if request.grammar else None
    return RequestError(f"The grammar cannot be enforced: {reason}", param=field, code="invalid_grammar")
