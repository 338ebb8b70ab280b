"""The prefix cache, its disk tier, and KV transfer between engines."""
