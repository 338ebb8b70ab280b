"""Ollama's dialect: chat, generate, embeddings and model information."""
