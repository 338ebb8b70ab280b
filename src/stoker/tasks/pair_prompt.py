"""The prompt in which a reranker reads a query and a document."""

import secrets
from functools import lru_cache

from stoker.errors import RequestError
from stoker.models.pooling import ChatPair, Pooling
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.text.sandbox import SandboxedTemplate


class PairPrompt:
    """Only the template's own control tokens are marked, so a document cannot end its turn."""

    def __init__(self, pooling: Pooling, tokenizer: Tokenizer) -> None:
        if isinstance(pooling.template, ChatPair):
            query, document = secrets.token_hex(8), secrets.token_hex(8)
            text = _render(pooling.template, tokenizer, system=pooling.prompt, query=query, document=document)
        else:
            text, query, document = pooling.template, "{query}", "{document}"
        before, _, rest = text.partition(query)
        between, found, after = rest.partition(document)
        if not found or text.count(query) + text.count(document) != 2:
            raise _template_error("it must show the query and then the document, once each")
        # The space before a text belongs to that text's first token.
        self.spaces = [" " * part.endswith(" ") for part in (before, between)]
        self.parts = list(map(tokenizer.controls.mark, (before.removesuffix(" "), between.removesuffix(" "), after)))

    def fill(self, query: str, document: str) -> str:
        before, between, after = self.parts
        return f"{before}{self.spaces[0]}{query}{between}{self.spaces[1]}{document}{after}"


def _render(pair: ChatPair, tokenizer: Tokenizer, **contents: str) -> str:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if pair.wants_parts else text}
        for role, text in contents.items()
        if text
    ]
    variables = {"add_generation_prompt": False, **tokenizer.named_tokens, **pair.variables, "messages": messages}
    try:
        return _compile(tokenizer.chat_template or "").render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        raise _template_error(str(error) or type(error).__name__) from None


@lru_cache(maxsize=8)
def _compile(source: str) -> SandboxedTemplate:
    return SandboxedTemplate(source, str)


def _template_error(reason: str) -> RequestError:
    message = f"The model's chat template cannot render a query and a document: {reason}"
    return RequestError(message, param="model", code="template_error")
