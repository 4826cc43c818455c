"""Turns prompts, frames and audio into the branches and segments that the transformer reads."""
