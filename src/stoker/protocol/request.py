"""What the frontend asks of an engine."""

from typing import Literal, get_args

MAX_TOP_LOGPROBS = 20

Priority = Literal["interactive", "completion", "agent", "background"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # The highest comes first.
DEFAULT_PRIORITY: Priority = "agent"
