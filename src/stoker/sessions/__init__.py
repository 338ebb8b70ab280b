"""The durable tree of turns, in SQLite."""
