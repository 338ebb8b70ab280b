"""Turns a caller's images into tiles for the vision encoder. Pillow is imported on first use."""
