"""Reading, quantizing and caching weights."""
