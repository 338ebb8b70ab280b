"""Where in a prompt a later one is likely to part from it. States that cannot rewind are snapshot there."""

_SPACING = 256
_TAIL = 128  # templates rewrite the end of a prompt in the next turn, and users edit it


def find_landmarks(prompt: list[int], end_tokens: frozenset[int], block: int) -> set[int]:
    """Lengths in whole blocks: at the ends of messages, thinned out apart from the first and last, and near the end."""
    ends = [position + 1 for position, token in enumerate(prompt) if token in end_tokens]
    spaced = ends[:1]
    for end in ends:
        if end - spaced[-1] >= _SPACING:
            spaced.append(end)
    lengths = [*spaced, *ends[-1:], len(prompt) - _TAIL, len(prompt) - 1]
    return {length // block * block for length in lengths if length >= block}
