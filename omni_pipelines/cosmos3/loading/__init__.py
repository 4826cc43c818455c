"""From a folder to weights on a device: files, placement, adapters, memory."""
