"""Audio files, their windows and their subtitles. PyAV is imported on first use."""
