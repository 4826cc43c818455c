"""From finished latents to outputs and files."""
