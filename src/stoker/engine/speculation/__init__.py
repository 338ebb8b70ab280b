"""Guessing the next tokens, so that one step can verify several. A guess is kept only where it equals the token that
its position draws anyway, so speculation changes the speed and nothing else."""
