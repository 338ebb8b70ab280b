"""Builds the command for each coding agent."""
