"""From checkpoint files to a network's weights: key maps, quantization and LoRA adapters."""
