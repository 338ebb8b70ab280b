"""POST /v1/embeddings"""

import base64
from typing import Any, Literal

import msgspec

from stoker.api.dialect import Models, dismiss_rest, required, take
from stoker.api.vectors import VectorExchange, read_texts
from stoker.errors import RequestError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import Dimensions, PoolingPipeline

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "add_special_tokens": (True,),
    **dict.fromkeys(("truncate_prompt_tokens", "normalize", "embd_normalize", "messages", "input_type", "task"), ()),
}


class EmbeddingsExchange(VectorExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        super().__init__(fields, scheduling)
        if isinstance(given := required(fields, "input"), list) and any(isinstance(one, int | list) for one in given):
            # Clients that send ids have made them with OpenAI's vocabulary, and the vectors would be nonsense.
            message = "input must be text, not token ids. In LangChain, set check_embedding_ctx_length=False"
            raise RequestError(message, param="input", code="unsupported_parameter")
        self._texts = read_texts(given, "input")
        self._dimensions: int | None = take(fields, "dimensions", Dimensions)
        self._base64 = take(fields, "encoding_format", Literal["float", "base64"]) == "base64"
        dismiss_rest(fields, _UNSUPPORTED, {"user"})

    def submit(self, models: Models) -> Completion:
        self._pooler = PoolingPipeline(models.find(self.model, "embed"), "embed", self._scheduling)
        inputs = self._pooler.texts(self._texts, "input", truncate=self._truncate, dimensions=self._dimensions)
        return self._pooler.submit(inputs, "input")

    def reply(self, reply: Reply) -> bytes:
        rows, tokens = self._pooler.vectors(reply, self._dimensions), reply.usage.prompt_tokens
        written = [base64.b64encode(row.tobytes()).decode() for row in rows] if self._base64 else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(written)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return msgspec.json.encode({"object": "list", "data": data, "model": reply.model, "usage": usage})
