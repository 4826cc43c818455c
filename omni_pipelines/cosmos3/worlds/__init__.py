"""Causal world models: their inputs, the rollout of one chunk after another, and the `World` that users step."""
