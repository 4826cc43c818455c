"""The precision that the current thread computes in."""

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off. Results that were computed under different answers must not be mixed."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
