"""The engine's event loop: it validates requests and sends outputs."""
