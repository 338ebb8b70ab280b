"""Writing the one grammar that the engine enforces for a reply."""
