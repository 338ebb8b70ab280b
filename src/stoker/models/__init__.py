"""Finds, downloads and reads checkpoints. Both the frontend and the engine use this package."""
