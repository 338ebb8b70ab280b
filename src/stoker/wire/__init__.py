"""The frontend-engine wire: TokenSpeed-compatible msgpack over ZeroMQ."""
