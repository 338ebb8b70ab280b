"""Output processing: the engine's token ids become frames."""
