"""The autoencoders between latents and pixels or audio."""
