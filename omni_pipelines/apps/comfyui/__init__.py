"""Nodes for ComfyUI. Only `install`, `widgets` and `media` can be imported outside it."""
