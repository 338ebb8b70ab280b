"""Chat templates and the parsing of replies. This package does no I/O and knows nothing of the engine."""
