"""The engine: it turns token ids into more token ids, in a process of its own."""
