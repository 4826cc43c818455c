"""From noise to latents: a `Run` holds one request's state, and the `Engine` steps runs in shared passes."""
