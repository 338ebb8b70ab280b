"""Checks a chat template's file before any request depends on it."""

import logging
import re
from itertools import product
from pathlib import Path

from stoker.errors import ModelError, RequestError
from stoker.models.tokenizers.loading import read_template
from stoker.models.tokenizers.tokenizer import ControlTokens
from stoker.text.template import ChatTemplate, Message

log = logging.getLogger(__name__)

_TEXT = "7304918265"  # Neither a change of case nor any escaping alters digits.
_USER = {"role": "user", "content": _TEXT}
_CONVERSATIONS = ([_USER], [{"role": "system", "content": "Be brief."}, _USER])
_NO_TOOLS: tuple[list[Message] | None, ...] = (None, [])  # Some templates take only one of these.
_NAMED_TOKENS = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "")
_HTML = re.compile(r"\s*<(!doctype html|html)\b", re.IGNORECASE)


def read_checked_template(file: Path) -> str:
    """Returns the source. Raises ModelError for a template that would drop the user's message. It needs no model."""
    try:
        source = read_template(file)
    except ModelError as error:
        raise ModelError(f"the chat template {error}") from None
    if _HTML.match(source):
        raise ModelError(f"{file} is an HTML page, not a chat template; download the raw file")
    try:
        template = ChatTemplate(source, _NAMED_TOKENS, ControlTokens(()))
    except Exception as error:  # Jinja lets Python's own compile errors through.
        raise ModelError(f"{file}: the chat template does not compile: {error}") from None
    prompts = []
    for messages, tools in product(_CONVERSATIONS, _NO_TOOLS):
        try:
            prompts.append(template.render(messages, tools))
        except RequestError as error:
            failure = str(error)
    if not prompts:  # It may need variables from a request, and a request that it fails on gets an error.
        log.warning("%s fails on a plain user message. %s", file, failure)
    elif not any(_TEXT in prompt for prompt in prompts):
        raise ModelError(f"{file}: the chat template does not show the user's message; it must render `messages`")
    return source
