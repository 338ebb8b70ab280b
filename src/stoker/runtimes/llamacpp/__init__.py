"""Runs GGUF models through llama.cpp, on any accelerator that it was built for."""
