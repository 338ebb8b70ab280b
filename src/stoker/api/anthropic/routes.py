"""The routes of Anthropic's dialect."""

from stoker.api.anthropic.errors import error_body
from stoker.api.anthropic.messages import MessagesExchange, count_tokens
from stoker.api.dialect import Dialect, Generating, Query

DIALECT = Dialect(
    [Generating("/v1/messages", MessagesExchange), Query("POST", "/v1/messages/count_tokens", count_tokens)],
    error_body,
)
