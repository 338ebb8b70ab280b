"""Runs mlx-lm's models on MLX."""
