"""Sends mixed requests to a server with little KV memory, and injects faults at random."""
