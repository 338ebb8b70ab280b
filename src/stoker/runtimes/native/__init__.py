"""The native runtime: Stoker's own CPU kernels over packed weights and KV blocks."""
