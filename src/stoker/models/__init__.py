"""Finding, downloading and reading checkpoints. Both the frontend and the engine use this package."""
