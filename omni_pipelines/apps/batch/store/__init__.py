"""A batch's output folder: its files, manifest, index and contact sheet."""
