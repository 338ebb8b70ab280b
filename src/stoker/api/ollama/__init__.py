"""Ollama's dialect: chat, generate and model information."""
