"""From noise to latents: a `DenoiseState` holds one request, and the `Engine` steps several in one forward pass."""
