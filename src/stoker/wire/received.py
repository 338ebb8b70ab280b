"""An output batch as Stoker's frontend decodes it."""
# mypy: disable-error-code="assignment"
# ruff: noqa: RUF012

from stoker.wire.messages import OutputBatch


class ReceivedBatch(OutputBatch, kw_only=True, tag=OutputBatch.__struct_config__.tag):
    """Has tuples in place of each row's lists of logprobs.

    Most rows have none. An empty tuple takes no allocation, whereas eight empty lists for each token would bring on
    three times as many garbage collections.
    """

    output_token_logprobs_val: list[tuple[float, ...]]
    output_token_logprobs_idx: list[tuple[int, ...]]
    input_token_logprobs_val: list[tuple[float | None, ...]] = []
    input_token_logprobs_idx: list[tuple[int, ...]] = []
    input_top_logprobs_val: list[tuple[list[float] | None, ...]] = []
    input_top_logprobs_idx: list[tuple[list[int] | None, ...]] = []
    output_top_logprobs_val: list[tuple[list[float], ...]] = []
    output_top_logprobs_idx: list[tuple[list[int], ...]] = []
