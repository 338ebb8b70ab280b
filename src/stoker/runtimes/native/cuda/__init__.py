"""The CUDA backend: the host side of the kernels in `csrc/cuda/`."""
