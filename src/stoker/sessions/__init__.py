"""Stored sessions: trees of turns in SQLite."""
