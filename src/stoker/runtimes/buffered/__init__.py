"""The shared base of the ONNX and MLX runtimes, whose libraries keep separate KV tensors for each sequence."""
