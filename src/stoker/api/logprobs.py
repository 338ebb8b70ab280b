"""A token's logprob in the shape of OpenAI's chat completions, which other dialects have adopted."""

from typing import Any

from stoker.generation.frames import Logprob


def logprob_object(entry: Logprob, *, with_ids: bool = False) -> dict[str, Any]:
    def fields(one: Logprob) -> dict[str, Any]:
        shown = {"token": one.token, "logprob": one.logprob, "bytes": list(one.data)}
        return {"id": one.token_id, **shown} if with_ids else shown

    return fields(entry) | {"top_logprobs": list(map(fields, entry.top))}
