"""The layers that graphs are built from. The `int`s that they pass around are buffers."""
