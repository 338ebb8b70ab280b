"""Safetensors checkpoints whose matrices are stored as codes and scales."""
