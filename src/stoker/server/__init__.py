"""The HTTP server: the ASGI app, the served models and the daemon process."""
