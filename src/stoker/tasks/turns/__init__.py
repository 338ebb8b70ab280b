"""A session's turns: from stored ones to a prompt, and from a reply to a stored one."""
