"""The checks of `stoker doctor --self-test`."""
