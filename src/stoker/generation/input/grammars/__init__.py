"""Writes the grammar that the engine enforces for a reply."""
