"""Trains a LoRA for the generation tower."""
