"""The HTTP dialects. Each turns JSON into a `Request`, and frames into bytes."""
