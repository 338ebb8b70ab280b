"""The prompt in which an embedder reads a text, or a reranker reads a query and a document."""

import re
import secrets
from functools import lru_cache

from stoker.errors import RequestError
from stoker.models.pooling import ChatPrompt, Pooling
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.text.sandbox import SandboxedTemplate

_ROLES = {"embed": ("user",), "rerank": ("query", "document")}
_INPUTS = {"embed": "a text", "rerank": "a query and a document"}


class PoolingPrompt:
    """Only the template's own control tokens are marked, so a text cannot end its turn."""

    def __init__(self, pooling: Pooling, tokenizer: Tokenizer) -> None:
        if isinstance(pooling.template, ChatPrompt):
            slots = {role: secrets.token_hex(8) for role in _ROLES[pooling.task]}
            try:
                text = _render(pooling.template, tokenizer, system=pooling.prompt, **slots)
            except Exception as error:  # a template is a program, and can fail in any way
                raise _template_error(pooling, str(error) or type(error).__name__) from None
        else:
            text, slots = pooling.template, {role: f"{{{role}}}" for role in _ROLES[pooling.task]}
        pieces = re.split(f"({'|'.join(map(re.escape, slots.values()))})", text)
        if pieces[1::2] != list(slots.values()):
            raise _template_error(pooling, "it must show each text once, and in order")
        *leading, last = pieces[::2]
        # The space before a text belongs to that text's first token.
        self.spaces = [" " * part.endswith(" ") for part in leading]
        self.parts = list(map(tokenizer.controls.mark, [*(part.removesuffix(" ") for part in leading), last]))

    def fill(self, *texts: str) -> str:
        return "".join(map("".join, zip(self.parts[:-1], self.spaces, texts, strict=True))) + self.parts[-1]


def _render(prompt: ChatPrompt, tokenizer: Tokenizer, **contents: str) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if prompt.wants_parts else text}
        for role, text in contents.items()
        if text
    ]
    variables = {"add_generation_prompt": False, **tokenizer.named_tokens, **prompt.variables, "messages": messages}
    text = _compile(prompt.source or tokenizer.chat_template or "").render(variables)
    bos = tokenizer.named_tokens.get("bos_token")
    if not prompt.adds_special_tokens or (bos and text.startswith(bos)):
        return text
    before, after = (b"".join(map(tokenizer.token_bytes, ids)).decode() for ids in tokenizer.special_ids_around(1)[0])
    return before + text + after


@lru_cache(maxsize=8)
def _compile(source: str) -> SandboxedTemplate:
    return SandboxedTemplate(source, str)


def _template_error(pooling: Pooling, reason: str) -> RequestError:
    message = f"The model's chat template cannot render {_INPUTS[pooling.task]}: {reason}"
    return RequestError(message, param="model", code="template_error")
