"""Speed against diffusers. Run `python -m benchmarks --help`."""
