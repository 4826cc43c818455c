"""Ways to skip the generation tower on some steps: SeaCache and cache-dit."""
