"""The state of one call, and the denoising loop."""
