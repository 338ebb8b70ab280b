"""The routes of the Responses dialect."""

from stoker.api.dialect import Dialect, Generating, Query
from stoker.api.openai.errors import error_body
from stoker.api.openai.responses import stored
from stoker.api.openai.responses.exchange import ResponseExchange

DIALECT = Dialect(
    [
        Generating("/v1/responses", ResponseExchange),
        Query("GET", "/v1/responses/{id:path}/input_items", stored.input_items),
        Query("GET", "/v1/responses/{id:path}", stored.retrieve),
        Query("DELETE", "/v1/responses/{id:path}", stored.delete),
    ],
    error_body,
)
