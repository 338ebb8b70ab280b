"""Storage for KV blocks and recurrent state slots."""
