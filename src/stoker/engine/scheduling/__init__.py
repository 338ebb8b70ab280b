"""The scheduler, which chooses the tokens of each step, and the sequences that it schedules."""
