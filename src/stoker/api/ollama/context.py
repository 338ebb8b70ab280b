"""The prompt of /api/generate: its `context`, which is the token ids of the conversation so far, and its truncation."""

import secrets
from typing import cast

from msgspec.structs import replace

from stoker.checks import countable
from stoker.errors import RequestError
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.request.types import Chat, Raw, Request
from stoker.request_warnings import warn
from stoker.tasks.turns.replay import encode_after


def prompt_with_context(inputs: InputProcessor, request: Request, context: list[int], truncate: bool | None) -> Prompt:
    """On overflow, it may drop the context, and with an explicit `truncate` also the start of the text."""
    try:
        return _after_context(inputs, request, context) if context else inputs.prompts(request)[0]
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        if context and isinstance(request.prompt, Chat) and inputs.truncates(request.prompt):
            warn("truncated_input", "context", f"context was dropped to fit the model's {inputs.context} tokens")
            return prompt_with_context(inputs, request, [], truncate)
        if not (truncate and (shorter := _without_start(inputs, request))):
            raise
    return inputs.prompts(replace(request, prompt=shorter))[0]


def _after_context(inputs: InputProcessor, request: Request, context: list[int]) -> Prompt:
    """Renders the new message after a stand-in for the earlier turns, and puts the context in the stand-in's place."""
    inputs.check_ids(context, "context")
    chat, tokenizer = cast(Chat, request.prompt), inputs.tokenizer
    *system, user = chat.messages
    stand_in = secrets.token_hex(12)
    if system:
        text = inputs.render(replace(chat, messages=[*system, {"role": "user", "content": stand_in}]))
        opening = tokenizer.encode(text.partition(stand_in)[0])[:-1]  # The last token may merge with the user's text.
        system = [] if context[: len(opening)] == opening else system
    if inputs.multimodal and len(text_ids := inputs.multimodal.without_image_tokens(context)) < len(context):
        warn("omitted_content", "context", "The images of earlier turns were left out, because context has no pixels")
        context = text_ids or context
    earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": stand_in}]
    # The template writes the token that ends a turn, which is not always the one that the model wrote.
    kept = context[:-1] if len(context) > 1 and context[-1] in tokenizer.control_ids else context

    def encode(marked: str) -> list[int]:
        if stand_in not in marked:
            raise RequestError(
                "The chat template does not show earlier replies", param="context", code="template_error"
            )
        return kept + encode_after(tokenizer, kept[-1], marked.partition(stand_in)[2])

    chat = replace(chat, messages=[*earlier, *system, user], truncation="disabled")
    return inputs.prompts(replace(request, prompt=chat), encode)[0]


def _without_start(inputs: InputProcessor, request: Request) -> Chat | Raw | None:
    """Keeps as much of the text's end as fits. Returns None if nothing does, or if the text has images."""
    source, tokenizer = request.prompt, inputs.tokenizer
    text = source.messages[-1]["content"] if isinstance(source, Chat) else source.prompts[0]
    if not isinstance(text, str):
        return None
    encode = tokenizer.encode_marked if isinstance(source, Chat) else tokenizer.encode  # as the prompt would be
    ids = encode(countable(text, "prompt"))
    length = inputs.count(source) if isinstance(source, Chat) else len(tokenizer.with_bos(ids))
    dropped = length - inputs.prompt_limit(request)
    if not 0 < dropped < len(ids):
        return None
    warn("truncated_input", "prompt", f"The first {dropped} of the {len(ids)} tokens of prompt were dropped")
    if isinstance(source, Raw):
        return Raw([tokenizer.with_bos(ids[dropped:])])
    user = {"role": "user", "content": tokenizer.decode(ids[dropped:])}
    return replace(source, messages=[*source.messages[:-1], user])
