"""Exported decoders on ONNX Runtime."""

import os

# The library reads this once, as it is imported. Its own switch comes too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
