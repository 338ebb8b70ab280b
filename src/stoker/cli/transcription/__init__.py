"""The work of `stoker transcribe`."""
