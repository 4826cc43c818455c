"""Scores for generated images and videos."""
