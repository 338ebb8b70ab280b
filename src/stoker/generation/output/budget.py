"""Bounds the size of a reply, which is held in memory until it has been read."""

from stoker.errors import RequestError
from stoker.generation.frames import Frame
from stoker.generation.output.generation import FrameTransform
from stoker.generation.request.types import Raw, Request
from stoker.protocol.request import GenerationRequest

MAX_REPLY_SIZE = 1 << 21
# These weights are in proportion to memory. A number of `hidden_states` or `token_ids_logprobs` weighs 1.
_TOKEN = 4
_LOGPROB = 8
_ECHOED_TOKEN = 1


class ReplyBudget:
    """Most replies end or are cancelled long before `max_tokens`, so only prompts and `min_tokens` count at first."""

    def __init__(self, request: Request, choices: list[GenerationRequest], hidden_size: int) -> None:
        first = choices[0]
        top, start, scored_ids = first.logprobs or (0, -1, None)
        echo = isinstance(request.prompt, Raw) and request.prompt.echo
        hidden = hidden_size if first.return_hidden_states else 0
        weights = {
            "return_hidden_states": hidden,
            "token_ids_logprob": len(scored_ids or ()),
            "top_logprobs" if top else "logprobs": _LOGPROB * (1 + top) if first.logprobs else 0,
            "n" if len(choices) > 1 else "max_tokens": _TOKEN,
        }
        self._param = max(weights, key=weights.__getitem__)
        self._per_token = sum(weights.values())
        prompt_tokens = sum(len(one.input_embeds or one.prompt_ids) for one in choices)
        scored = prompt_tokens - start * len(choices) if start >= 0 else 0
        per_score = self._per_token - _TOKEN - hidden
        self._of_prompts = (hidden + _ECHOED_TOKEN * echo) * prompt_tokens + per_score * scored
        self._check(sum(one.min_tokens for one in choices))

    def enforced_before(self, transform: FrameTransform | None) -> FrameTransform:
        def enforced(frame: Frame) -> Frame:
            self._check(frame.usage.completion_tokens)
            return transform(frame) if transform else frame

        return enforced

    def _check(self, tokens: int) -> None:
        if self._of_prompts + tokens * self._per_token > MAX_REPLY_SIZE:
            message = (
                f"With this {self._param}, the reply is over the size limit of {MAX_REPLY_SIZE:,}. In all choices, a "
                f"token counts {_TOKEN}, a logprob {_LOGPROB}, and an echoed token or any other number 1."
            )
            raise RequestError(message, param=self._param, code="reply_too_large")
