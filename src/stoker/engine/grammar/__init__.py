"""Holding a reply to a grammar and to a budget for its reasoning. Only here does the engine know what tokens spell."""
