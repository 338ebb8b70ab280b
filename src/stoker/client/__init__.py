"""Using a server that is already running."""
