"""Reads job files into checked jobs."""
