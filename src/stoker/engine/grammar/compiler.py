"""Compiles a request's grammar, thinking budget, stop strings and the sampler's words, off the engine's thread."""

import copy
import json
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TYPE_CHECKING

from stoker.engine.compat.stop_strings import StopStrings
from stoker.engine.compat.structural_tag import tag_grammar
from stoker.engine.grammar.state import (
    CompiledGrammar,
    GrammarError,
    GrammarState,
    GrammarThread,
    ReasoningBudget,
    compute_mask,
    grammar_refusal,
)
from stoker.engine.sampling.words import Words, compile_words, text_field
from stoker.engine.shared import IdentityCache
from stoker.errors import RequestError
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.compilation import (
    SHORT_GRAMMAR_LENGTH,
    check_length,
    may_be_costly,
    on_large_stack,
    to_lark,
    validation_error,
)
from stoker.protocol.lark import limit_whitespace
from stoker.protocol.request import GenerationRequest, Grammar, ReasoningMarkers
from stoker.semaphore import SizeClassSemaphore

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from stoker.engine.vocabulary import Vocabulary

Compiled = tuple[GrammarState | None, StopStrings | None, Words]


def field_to_compile(request: GenerationRequest) -> str | None:
    """Returns the name of a field that needs the compiler, if the request has one."""
    if request.grammar:
        return request.grammar.kind
    if request.stop:
        return "stop"
    return text_field(request.sampler) if request.thinking_budget is None else "thinking_budget"


class GrammarCompiler:
    """llguidance releases the GIL while it compiles. The tokenizer is read when it is first needed."""

    def __init__(self, tokenizer: Callable[[], Tokenizer], vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._vocabulary: Vocabulary | None = None
        self._reading = threading.Lock()
        self._compiling = SizeClassSemaphore(SHORT_GRAMMAR_LENGTH)

    @property
    def vocabulary(self) -> "Vocabulary":
        from stoker.engine.vocabulary import Vocabulary

        with self._reading:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer(), self._vocab_size, self._end_tokens)
        return self._vocabulary

    def compile(self, grammar: Grammar, cancelled: Callable[[], bool]) -> CompiledGrammar:
        """Raises RequestError, or CancelledError if `cancelled` becomes true before the last phase."""
        try:
            source = self._source(grammar, cancelled)
            if may_be_costly(source) and (fault := validation_error(source, cancelled)):
                raise GrammarError(fault)
            with self._compiling.slot(len(source)):
                if cancelled():
                    raise CancelledError
                matcher = on_large_stack(self._matcher, source)
                return CompiledGrammar(
                    matcher, compute_mask(matcher, self._vocab_size)
                )  # The first mask shows most errors.
        except (GrammarError, ValueError, TypeError, RecursionError) as error:
            raise grammar_refusal(grammar, error) from None

    def _source(self, grammar: Grammar, cancelled: Callable[[], bool]) -> str:
        from llguidance import LLMatcher

        kind, text = grammar
        check_length(len(text))
        if kind == "regex":
            return LLMatcher.grammar_from_regex(text)
        if kind == "structural_tag":
            return LLMatcher.grammar_from_lark(tag_grammar(text, self.vocabulary.controls))
        if kind == "ebnf":
            return LLMatcher.grammar_from_lark(to_lark(text, cancelled))
        schema = json.loads(text)
        if schema is not True and not isinstance(schema, dict):
            raise GrammarError("a schema must be an object, or true")
        return LLMatcher.grammar_from_json_schema(limit_whitespace({} if schema is True else schema))

    def _matcher(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # Verbose errors would quote the reply.
        return LLMatcher(self.vocabulary.llguidance, source, log_level=0, limits=limits)


class Compilation:
    """Prepares the choices of one request, and compiles their grammar once.

    Requests do not share a compiled grammar: its lexer grows with use, so one could exhaust its limits for another.
    """

    def __init__(self, compiler: GrammarCompiler, grammar: Grammar | None) -> None:
        self._compiler = compiler
        self._grammar = grammar
        self._thread = GrammarThread()
        self._shared = IdentityCache()
        self._outcome: CompiledGrammar | RequestError | None = None

    def prepare(self, request: GenerationRequest) -> Future[Compiled]:
        """The future fails with RequestError if the request is at fault. It can be cancelled until it is done."""
        future: Future[Compiled] = Future()

        def job() -> None:
            if future.cancelled():
                return
            try:
                words = self._shared.once(compile_words, request.sampler, self._compiler.vocabulary)
                compiled = self._state(request, future.cancelled), self._stops(request), words
                settle = partial(future.set_result, compiled)
            except BaseException as error:  # A panic in llguidance is not an Exception.
                settle = partial(future.set_exception, error.with_traceback(None))
            if future.set_running_or_notify_cancel():
                settle()

        self._thread.submit(job)
        return future

    def _start(self, grammar: Grammar, cancelled: Callable[[], bool]) -> CompiledGrammar:
        try:
            self._outcome = self._outcome or self._compiler.compile(grammar, cancelled)
        except RequestError as error:
            self._outcome = error
        if isinstance(self._outcome, RequestError):
            raise copy.copy(self._outcome)
        return self._outcome

    def _state(self, request: GenerationRequest, cancelled: Callable[[], bool]) -> GrammarState | None:
        budget = None
        if request.thinking_budget is not None:
            markers = request.reasoning or self._default_markers(request.prompt_ids)
            budget = ReasoningBudget(request.thinking_budget, markers)
        elif self._grammar is None:
            return None
        start = self._start(self._grammar, cancelled) if self._grammar else None
        state = GrammarState(self._compiler.vocabulary, self._thread, start, budget)
        try:
            state.replay(request.output_ids)
        except GrammarError as error:
            raise grammar_refusal(self._grammar, error) from None
        return state

    def _stops(self, request: GenerationRequest) -> StopStrings | None:
        if not request.stop:
            return None
        stops = StopStrings(request.stop, self._compiler.vocabulary.tokens)
        for token in request.output_ids:
            stops.match(token, armed=False)
        return stops

    def _default_markers(self, prompt: list[int]) -> ReasoningMarkers:
        """These apply if the frontend does not say how the model marks its reasoning."""
        tokens = self._compiler.vocabulary.tokens
        if b"</think>" not in tokens:
            message = "thinking_budget needs custom_params.reasoning, as this model has no </think> token"
            raise RequestError(message, param="thinking_budget")
        opened = b"".join(tokens[token] for token in prompt[-4:]).rstrip().endswith(b"<think>")
        return ReasoningMarkers("<think>", "</think>", opened, [tokens.index(b"</think>")])
