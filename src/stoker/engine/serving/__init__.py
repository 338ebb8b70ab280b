"""The engine's event loop, and the sending of its outputs."""
