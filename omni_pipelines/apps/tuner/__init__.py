"""Finds the fastest step cache that stays above a quality floor."""
