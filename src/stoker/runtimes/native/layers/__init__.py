"""The layers that architectures are built from. An `int` that they pass around names a buffer in the program."""
