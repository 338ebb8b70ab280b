"""Speculative decoding: a drafter proposes tokens, and one step verifies several.

A draft token is accepted only if it equals the token that its position samples anyway, so the output never changes.
"""
