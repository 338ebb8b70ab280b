"""mlx-lm's models on MLX."""
