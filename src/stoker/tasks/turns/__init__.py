"""Builds prompts from a session's stored turns, and stores new turns."""
