"""Chat templates, reasoning and tool calls, UTF-8 and stop strings. Pure: no I/O, and no knowledge of the engine."""
