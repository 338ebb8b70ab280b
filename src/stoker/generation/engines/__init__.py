"""The parts of the supervisor. Child processes, foreign engines and Ray replicas all join it in the same way."""
