"""Supervising engines. Child processes, foreign engines and Ray replicas all join it in the same way."""
