"""Images, from what a caller gives to the tiles that a vision tower reads. Pillow is imported on first use."""
