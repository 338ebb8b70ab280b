"""Finding, downloading and removing models."""
