"""Batch rendering of many jobs into a folder, on one machine or several."""
