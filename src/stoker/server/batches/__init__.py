"""Runs the requests of batches through the routes of the server."""
