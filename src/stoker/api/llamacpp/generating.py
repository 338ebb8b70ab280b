"""The routes of llama.cpp's dialect that generate."""

from stoker.api.dialect import Dialect, Generating
from stoker.api.llamacpp.completion import CompletionExchange
from stoker.api.llamacpp.infill import InfillExchange
from stoker.api.openai.errors import error_body

DIALECT = Dialect(
    [
        Generating("/completion", CompletionExchange),
        Generating("/completions", CompletionExchange),
        Generating("/infill", InfillExchange),
    ],
    error_body,
)
