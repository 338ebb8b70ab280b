"""Speech to text, for audio of any length."""
