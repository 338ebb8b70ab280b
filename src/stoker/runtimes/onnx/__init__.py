"""Runs exported decoders on ONNX Runtime."""

import os

# ONNX Runtime reads this on import. Its `disable_telemetry_events` comes too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
